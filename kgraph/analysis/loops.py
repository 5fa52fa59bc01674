"""Reading a loop's index and its trips."""

from __future__ import annotations

from typing import Any, NamedTuple

from kgraph.errors import GraphError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import Expr, as_expr, ref, typed_ref
from kgraph.graph.kernel import KernelGraph


class Range(NamedTuple):
    start: Expr
    stop: Expr
    step: Expr


def for_loop_coords(graph: KernelGraph, loop: int) -> tuple[int, int]:
    """A loop's (ForLoop dimension, iterator)."""
    iterator = graph.mapper.need(graph.control.checked_node(loop), "dest")
    return graph.mapper.need(loop, dims.ForLoop), iterator


def loop_range(graph: KernelGraph, loop: int) -> Range:
    """The bound in a loop's condition, with the start and step of its sections (0 and 1 where it has none)."""
    condition = loop_payload(graph, loop).condition
    _, iterator = for_loop_coords(graph, loop)
    if condition.op != "lt" or condition.args[0].op != "ref" or condition.refs.count(iterator) != 1:
        raise GraphError(f"the condition of loop {loop} must be `iterator < bound`, not {condition}")

    def assigned(kind: type[edges.ControlEdge], default: Any) -> Expr:
        assigns = [op for op in graph.control.section(loop, kind) if graph.mapper.get(op, "dest") == iterator]
        return graph.control[assigns[0]].expression if assigns else as_expr(default)

    following = assigned(edges.ForLoopIncrement, ref(iterator) + 1)
    step = (following - ref(iterator)).rewrite(lambda x: typed_ref(x.data, "int") if x.op == "ref" else None)
    return Range(assigned(edges.Initialize, 0), condition.args[1], step)


def loop_payload(graph: KernelGraph, loop: int) -> ops.ForLoopOp:
    if not isinstance(graph.control[loop], ops.ForLoopOp):
        raise GraphError(f"{graph.control.describe(loop)} is not a ForLoopOp")
    return graph.control[loop]
