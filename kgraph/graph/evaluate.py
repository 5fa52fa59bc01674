"""The value of an expression, over Python numbers or NumPy arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kgraph.graph.expr import Expr

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": np.logical_not,
    "min": np.fmin,
    "max": np.fmax,
    "where": np.where,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sin": np.sin,
    "cos": np.cos,
    "named": lambda x: x,
}


def evaluate(expr: Expr, values: Mapping[Any, Any]) -> Any:
    """`values` maps each leaf's identity (see `Expr.substitute`) to its value. Floats are computed in fp32."""
    done: dict[Expr, Any] = {}

    def visit(node: Expr) -> Any:
        if node.op == "const":
            return np.float32(node.data) if node.kind == "float" else node.data
        if not node.args:
            return values[node.data]
        if node not in done:
            done[node] = _compute(node, [visit(arg) for arg in node.args])
        return done[node]

    return visit(expr)


def _compute(node: Expr, args: list[Any]) -> Any:
    if node.op == "sum":
        factors, total = node.data
        for arg, factor in zip(args, factors, strict=True):
            total = total + (arg if factor == 1 else arg * factor)
        return total
    if node.op == "cast":
        rounded = node.data.round(args[0])
        return rounded.astype(np.int64) if node.kind == "int" else rounded
    return FUNCTIONS[node.op](*args)
