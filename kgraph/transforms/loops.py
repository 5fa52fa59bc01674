"""Making, cloning and deleting loops."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from kgraph.errors import GraphError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import ONE, ZERO, Expr, as_expr, ref, typed_ref
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.sizes import Size
from kgraph.transforms.editing import add_op, append, remove_op, update_op


class Range(NamedTuple):
    start: Expr
    stop: Expr
    step: Expr


def range_for(graph: KernelGraph, size: Size, name: str, for_loop_coord: int | None = None) -> tuple[int, int]:
    """Add a loop over `range(size)`, with no parent and no body. Returns (ForLoop dimension, loop operation)."""
    return loop_over(graph, Range(ZERO, as_expr(size), ONE), size, name, for_loop_coord)


def loop_over(graph: KernelGraph, trips: Range, size: Size, name: str, dimension: int | None = None) -> tuple[int, int]:
    """Like `range_for`, with any start and step."""
    if dimension is not None:
        dimension = graph.coordinates.checked_node(dimension)
    iterator = graph.coordinates.add(dims.Linear(size, 1, name=name))
    dimension = dimension or graph.coordinates.add(dims.ForLoop(size, 1, name=name))
    graph.coordinates.add(edges.DataFlow(), [iterator], [dimension])
    loop = add_op(graph, ops.ForLoopOp(ref(iterator) < trips.stop, name), dest=iterator)
    graph.mapper.connect(loop, dimension, dims.ForLoop)
    append(graph, loop, [add_op(graph, ops.Assign(trips.start), dest=iterator)], edges.Initialize)
    append(graph, loop, [add_op(graph, ops.Assign(ref(iterator) + trips.step), dest=iterator)], edges.ForLoopIncrement)
    return dimension, loop


def unrolled_loop(graph: KernelGraph, size: int, name: str) -> tuple[int, int]:
    """A loop whose index is a constant once the compiler has unrolled it, and so may number registers."""
    dimension, loop = range_for(graph, size, name)
    update_op(graph, loop, unroll=True)
    return dimension, loop


def for_loop_coords(graph: KernelGraph, loop: int) -> tuple[int, int]:
    """A loop's (ForLoop dimension, iterator)."""
    iterator = graph.mapper.need(graph.control.checked_node(loop), "dest")
    return graph.mapper.need(loop, dims.ForLoop), iterator


def loop_range(graph: KernelGraph, loop: int) -> Range:
    """The bound in a loop's condition, with the start and step of its sections (0 and 1 where it has none)."""
    condition = _loop_payload(graph, loop).condition
    _, iterator = for_loop_coords(graph, loop)
    if condition.op != "lt" or condition.args[0].op != "ref" or condition.refs.count(iterator) != 1:
        raise GraphError(f"the condition of loop {loop} must be `iterator < bound`, not {condition}")

    def assigned(kind: type[edges.ControlEdge], default: Any) -> Expr:
        assigns = [op for op in graph.control.section(loop, kind) if graph.mapper.get(op, "dest") == iterator]
        return graph.control[assigns[0]].expression if assigns else as_expr(default)

    following = assigned(edges.ForLoopIncrement, ref(iterator) + 1)
    step = (following - ref(iterator)).rewrite(lambda x: typed_ref(x.data, "int") if x.op == "ref" else None)
    return Range(assigned(edges.Initialize, 0), condition.args[1], step)


def clone_for_loop(graph: KernelGraph, loop: int, name: str | None = None) -> int:
    """A new, unattached loop with the same trips and no body. It shares the ForLoop dimension."""
    trips = loop_range(graph, loop)
    dimension, iterator = for_loop_coords(graph, loop)
    name = graph.control[loop].name if name is None else name
    _, clone = loop_over(graph, trips, graph.coordinates[iterator].size, name, dimension)
    update_op(graph, clone, unroll=graph.control[loop].unroll)
    (increment,) = graph.control.section(clone, edges.ForLoopIncrement)
    renamed = {iterator: ref(graph.mapper.need(clone, "dest"))}  # the step may depend on the iterator
    graph.control[increment] = graph.control[increment].rewritten(lambda expr: expr.substitute(renamed))
    graph.coordinates[graph.mapper.need(clone, "dest")] = replace(graph.coordinates[iterator], name=name)
    return clone


def purge_for(graph: KernelGraph, loop: int) -> None:
    """Delete a loop, its contents, and the loop dimensions that nothing else uses. What follows it stays."""
    _loop_payload(graph, loop)
    loops = [op for op in graph.control.walk(loop) if isinstance(graph.control[op], ops.ForLoopOp)]
    own = {graph.mapper.get(op, role) for op in loops for role in ("dest", dims.ForLoop)}
    remove_op(graph, loop)
    for tag in sorted(filter(None, own)):
        indexes = any(isinstance(graph.coordinates[e], edges.IndexEdge) for e in graph.coordinates.neighbours(tag))
        if not indexes and not graph.mapper.of_dimension(tag):
            graph.coordinates.remove(tag)


def _loop_payload(graph: KernelGraph, loop: int) -> ops.ForLoopOp:
    if not isinstance(graph.control[loop], ops.ForLoopOp):
        raise GraphError(f"{graph.control.describe(loop)} is not a ForLoopOp")
    return graph.control[loop]
