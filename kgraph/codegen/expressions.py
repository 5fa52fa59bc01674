"""Printing resolved expressions as C."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from kgraph.codegen.source import Line, Source
from kgraph.dtypes import DType
from kgraph.errors import GraphError
from kgraph.graph.expr import ZERO, Expr, const
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.text import signed_terms

_OR, _AND, _BITS, _COMPARE, _SUM, _PRODUCT, _UNARY = range(1, 8)
_INFIX = {"or": ("||", _OR), "and": ("&&", _AND), "lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE)}
_INFIX |= {"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT)}
_OWN_CALLS = {"div": "divide", "exp": "fast_exp", "exp2": "fast_exp2"}


def literal(value: Any) -> str:
    if isinstance(value, int):
        return str(value).lower()
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"{single}f" if math.isfinite(single) else f"from_bits({int(single.view(np.uint32)):#x})"


def split_by(total: Expr, varying: Set[Any]) -> tuple[Expr, Expr]:
    """An integer as the sum of a part that has none of these leaves, and the rest. Products are multiplied out."""

    def varies(node: Expr) -> bool:
        return any(leaf.data in varying for leaf in node.leaves)

    terms, constant = total.terms()
    common, rest = const(constant), ZERO
    for term, factor in terms.items():
        parts = (ZERO, term) if varies(term) else (term, ZERO)
        if term.op == "mul" and sum(map(varies, term.args)) == 1:
            fixed, moving = sorted(term.args, key=varies)
            inner = split_by(moving, varying)
            parts = inner[0] * fixed, inner[1] * fixed
        common, rest = common + parts[0] * factor, rest + parts[1] * factor
    return common, rest


class Printer:
    """An integer expression has the C type `long long` exactly where its range needs 64 bits."""

    def __init__(self, graph: KernelGraph, source: Source, calls: Mapping[str, str]) -> None:
        self._graph, self._source, self.calls = graph, source, {**_OWN_CALLS, **calls}
        self._local: Mapping[Any, str] = {}
        self.elements: Mapping[Any, str] = {}  # within a loop over registers, each operand tile's element

    def __call__(self, expr: Expr, local: Mapping[Any, str] | None = None) -> str:
        """`local` gives the text of leaves that differ from one use to the next."""
        self._local = local or {}
        return self._show(expr)

    def narrow(self, expr: Expr, local: Mapping[Any, str] | None = None) -> str:
        """For a result that is known to fit 32 bits, such as a loop's next trip."""
        self._local = local or {}
        return signed_terms(expr, lambda term: self._show(term, _PRODUCT)) if expr.op == "sum" else self._show(expr)

    def _show(self, node: Expr, binding: int = 0) -> str:
        text, level = self._text(node)
        if (
            node.kind == "int"
            and node.op not in ("cast", "named", "philox")
            and not _is_wide(node)
            and any(map(_is_wide, node.args))
        ):
            text, level = f"(int)({text})", _UNARY
        return f"({text})" if level < binding else text

    def _wide(self, node: Expr, binding: int) -> str:
        return self._show(node, binding) if _is_wide(node) else f"(i64){self._show(node, _UNARY)}"

    def _text(self, node: Expr) -> tuple[str, int]:
        op, args = node.op, node.args
        if op == "const":
            return literal(node.data), _SUM if node.data < 0 else _UNARY
        if not args:
            return self._leaf(node), _UNARY
        if op == "named":
            return self._named(node), _UNARY
        if op == "sum":
            return self._sum(node), _SUM
        if op == "mul" and _is_wide(node) and not any(map(_is_wide, args)):
            return f"{self._wide(args[0], _PRODUCT)} * {self._show(args[1], _UNARY)}", _PRODUCT
        if op in _INFIX:
            sign, level = _INFIX[op]
            tightest = _SUM if level == _COMPARE else level
            return f"{self._show(args[0], tightest)} {sign} {self._show(args[1], max(tightest, level + 1))}", level
        if op in ("floordiv", "mod", "xor"):
            return self._integer(node)
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '!'}({self._show(args[0])})", _UNARY
        if op == "where":
            return "{} ? {} : {}".format(*(self._show(arg, _OR) for arg in args)), 0
        if op == "cast":
            return self._cast(node.data, args[0]), _UNARY
        if op == "philox":
            return f"philox_byte({', '.join(map(self._show, args))})", _UNARY
        widen = node.kind == "int" and any(map(_is_wide, args))
        operands = ", ".join(self._wide(arg, 0) if widen else self._show(arg) for arg in args)
        return f"{self.calls[op if node.kind == 'float' else f'int_{op}']}({operands})", _UNARY

    def _leaf(self, node: Expr) -> str:
        name = self._local.get(node.data) or self.elements.get(node.data) or self._source.name_of(node.data)
        if name is None:
            thing = self._graph.coordinates.describe(node.data) if node.op == "ref" else node
            raise GraphError(f"{thing} is used where it has no value")
        return name

    def _named(self, node: Expr) -> str:
        """Define it in the outermost block that knows all its leaves, and so outside the loops that do not."""
        source, (value,) = self._source, node.args
        if any(leaf.op == "ref" and leaf.limit is None for leaf in value.leaves):
            return f"(int)({self._show(value)})"  # it reads a variable, and so may change
        depth = max((source.depth_of(leaf.data) or 0 for leaf in value.leaves), default=0)
        block = source.blocks[max(depth, 1)]
        if node not in block.names:
            text = self._show(value)
            block.names[node] = source.identifier(self._graph.coordinates[node.data].name or "index")
            block.lines.append(Line(f"const int {block.names[node]} = {text};", None))
        return block.names[node]

    def _sum(self, node: Expr) -> str:
        terms, _ = node.terms()
        first = min(terms, key=lambda term: terms[term] < 0)

        def term_text(term: Expr) -> str:
            wide = _is_wide(term * terms[term]) or (_is_wide(node) and term is first)
            return self._wide(term, _PRODUCT) if wide else self._show(term, _PRODUCT)

        return signed_terms(node, term_text)

    def _integer(self, node: Expr) -> tuple[str, int]:
        a, b = node.args
        if node.op == "xor":
            return f"{self._show(a, _UNARY)} ^ {self._show(b, _UNARY)}", _BITS
        if (by := b.constant or 0) > 0 and by & (by - 1) == 0 and by < 2**31:
            action = f">> {by.bit_length() - 1}" if node.op == "floordiv" else f"& {by - 1}"
            return f"{self._show(a, _UNARY)} {action}", _BITS
        if a.lo >= 0 and b.lo >= 0:
            return (
                f"{self._show(a, _PRODUCT)} {'/' if node.op == 'floordiv' else '%'} {self._show(b, _UNARY)}",
                _PRODUCT,
            )
        call = f"floor_{node.op.removeprefix('floor')}<{'i64' if any(map(_is_wide, (node, a, b))) else 'int'}>"
        return f"{call}({self._show(a)}, {self._show(b)})", _UNARY

    def _cast(self, dtype: DType, value: Expr) -> str:
        if dtype.is_narrow_float:
            return f"widen(narrow<{dtype}>({self._show(value)}))"
        return f"({dtype.kind}){'(u8)' * (dtype is DType.U8)}{self._show(value, _UNARY)}"


def _is_wide(node: Expr) -> bool:
    return node.kind == "int" and node.bits == 64
