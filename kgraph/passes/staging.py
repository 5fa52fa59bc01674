"""Staging the operands of tile products in shared memory."""

from __future__ import annotations

import contextlib
import math

from kgraph.analysis.dataflow import Dataflow
from kgraph.errors import GraphError, NotApplicable
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import FALSE, TRUE, ZERO, const, ref
from kgraph.graph.indexing import Indexer
from kgraph.graph.kernel import KernelGraph
from kgraph.passes.base import compute_threads, tile_level_pass
from kgraph.transforms import create_internal_tile, range_for, remove_op
from kgraph.transforms.arrangements import add_buffer
from kgraph.transforms.editing import (
    add_op,
    append,
    insert_after,
    insert_before,
    redirect,
    update_dimension,
    update_op,
    wrap,
)

SIDES = ("lhs", "rhs")
THREADS_ACROSS = 16  # of a product on thread tiles
_FRAGMENT_DEPTH = _LONGEST_RUN = 4


def is_buffer(graph: KernelGraph, tag: int) -> bool:
    return isinstance(graph.coordinates[tag], dims.LDS)


@tile_level_pass
def stage_operands(graph: KernelGraph) -> None:
    """Make products read their operands from shared memory. A computed left operand may stay in registers.

    a = load; c += a @ b   becomes   a = load; buffer = a; c += buffer @ ...
    """
    if not graph.control.find(ops.TensorContraction):
        raise NotApplicable("the kernel has no tile product")
    if graph.coordinates.find(edges.Layout):
        raise NotApplicable("the tiles already have layouts; it runs before assign_layouts")
    stager = _Stager(graph)
    for product in stager.flow.find(ops.TensorContraction):
        for side, role in enumerate(SIDES):
            if role == "rhs" or not _stays_in_registers(stager.flow, product):
                stager.stage(product, side)


def _stays_in_registers(flow: Dataflow, product: int) -> bool:
    """Only an operand computed in the same trip does: ptxas 13.0 can overwrite one that is kept across trips."""
    graph = flow.graph
    writers = flow.writers[graph.mapper.need(product, "lhs")]
    is_computed = not any(isinstance(graph.control[op], ops.LoadTiled | ops.Transpose) for op in writers)
    return is_computed and any(
        flow.siblings[op] is flow.siblings[product] and flow.rank[op] < flow.rank[product] for op in writers
    )


class _Stager:
    def __init__(self, graph: KernelGraph) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        self._buffers: dict[int, int] = {}

    def stage(self, product: int, side: int) -> None:
        graph, flow = self.graph, self.flow
        tile = graph.mapper.need(product, SIDES[side])
        if is_buffer(graph, tile):
            return
        source = flow.definition(tile)
        transpose = source if source and isinstance(graph.control[source], ops.Transpose) else None
        staged = tile
        if transpose and flow.definition(graph.mapper.need(transpose, "source")):  # the original is never updated
            staged = graph.mapper.need(transpose, "source")
            flags = [flag or number == side for number, flag in enumerate(graph.control[product].transposed)]
            update_op(graph, product, transposed=tuple(flags))
        graph.mapper.connect(product, self._buffers.get(staged) or self._buffer(staged, product), SIDES[side])
        flow.refresh(product)
        if transpose and staged != tile and not flow.readers[tile]:
            remove_op(graph, transpose)
            flow.refresh(transpose)

    def _buffer(self, tile: int, product: int) -> int:
        graph, source = self.graph, self.flow.definition(tile)
        payload = graph.coordinates[tile]
        loaded = source is not None and isinstance(graph.control[source], ops.LoadTiled)
        axis = Indexer(graph).contiguous_axis(graph.mapper.need(source, dims.User)) if source and loaded else 1
        name = f"{payload.name.removesuffix('_tile') or 'operand'}_shared"
        buffer = add_buffer(graph, name, payload.sizes, payload.dtype, 1 if axis is None else axis)
        store = add_op(graph, ops.StoreLDSTile(), tile=tile, lds=buffer)
        if source is None:
            insert_before(graph, product, [store])
            return buffer
        insert_after(graph, source, [store])
        self._buffers[tile] = buffer
        if loaded and self.flow.readers[tile] == [product]:
            with contextlib.suppress(GraphError):  # a tile that the threads cannot share equally stays as it is
                threads, row_major = compute_threads(graph), [payload.layout] if axis else []
                internal = create_internal_tile(
                    graph, payload.dtype, tile, workgroup_size=threads, widening=False, transposed_layouts=row_major
                )
                for op in (source, store):
                    redirect(graph, op, {tile: internal})
        return buffer


@tile_level_pass
def load_fragments(graph: KernelGraph) -> None:
    """Run each product that has no matrix instruction on thread tiles, a few steps of K at a time.

    c += A @ B   becomes   for step: a = A[:, step]; b = B[step, :]; c += a @ b
    """
    stager = _Stager(graph)
    products = [op for op in stager.flow.find(ops.TensorContraction) if not graph.control[op].instruction]
    if not products:
        raise NotApplicable("no product is left for thread tiles")
    for product in products:
        for side in (0, 1):
            stager.stage(product, side)
    for product in products:
        _loop_over_fragments(graph, product)


def _loop_over_fragments(graph: KernelGraph, product: int) -> None:
    payload, total = graph.control[product], graph.mapper.need(product, "dest")
    buffers = [graph.mapper.need(product, role) for role in SIDES]
    depth = graph.shape(buffers[0])[0 if payload.transposed[0] else 1]
    step_depth = math.gcd(depth, _FRAGMENT_DEPTH)
    step, loop = range_for(graph, depth // step_depth, "step")
    runs, loads, indexer = [], [], Indexer(graph)
    for side, (buffer, transposed) in enumerate(zip(buffers, payload.transposed, strict=True)):
        outer = graph.shape(total)[side]
        run = math.gcd(outer, _LONGEST_RUN * THREADS_ACROSS) // THREADS_ACROSS or 1
        runs.append(run if indexer.contiguous_axis(buffer) == side ^ transposed else 1)
        sizes = (step_depth, outer) if side else (outer, step_depth)
        tile = graph.coordinates.add(dims.MacroTile(sizes, dtype=graph.coordinates[buffer].dtype, name=SIDES[side]))
        origin = (ref(step) * step_depth, ZERO) if side ^ transposed else (ZERO, ref(step) * step_depth)
        loads.append(add_op(graph, ops.LoadLDSTile(origin=origin, transposed=transposed), lds=buffer, tile=tile))
        graph.mapper.connect(product, tile, SIDES[side])
    update_dimension(graph, total, sub_tile_sizes=tuple(runs))
    if payload.accumulate is FALSE:
        insert_before(graph, product, [add_op(graph, ops.Assign(const(0.0)), dest=total)])
    graph.control[product] = ops.TensorContraction(accumulate=TRUE)
    append(graph, loop, loads)
    wrap(graph, product, loop)
