"""Handing tile loads and stores to the copy engine."""

from __future__ import annotations

import math

from kgraph.analysis.dataflow import Dataflow
from kgraph.dtypes import DType
from kgraph.errors import NotApplicable
from kgraph.graph import dims, edges, ops
from kgraph.graph.descriptors import CHUNK
from kgraph.graph.expr import TRUE, ZERO, ref
from kgraph.graph.indexing import Indexer
from kgraph.graph.kernel import KernelGraph
from kgraph.passes.base import tile_level_pass
from kgraph.passes.boxes import BOX_ALIGNMENT, tensor_mapping
from kgraph.passes.channels import room_beside_stages
from kgraph.passes.staging import staged_load
from kgraph.targets import target_of
from kgraph.transforms import remove_op
from kgraph.transforms.arrangements import add_buffer, add_slots, swizzle_buffer
from kgraph.transforms.editing import (
    add_op,
    append,
    insert_before,
    prepend,
    replace_op,
    update_dimension,
    update_op,
    wrap,
)
from kgraph.transforms.loops import unrolled_loop


def _check_unmasked(indexer: Indexer, op: int) -> None:
    if indexer.resolve(indexer.graph.control[op].mask) is not TRUE or indexer.tile_operands(op):
        name = indexer.graph.coordinates[indexer.graph.mapper.need(op, dims.User)].name
        raise NotApplicable(f"an access to {name} has a mask, or gathers")


def _align(graph: KernelGraph, buffer: int) -> None:
    update_dimension(graph, buffer, alignment=max(graph.coordinates[buffer].alignment, BOX_ALIGNMENT))


@tile_level_pass
def select_bulk_copies(graph: KernelGraph) -> None:
    """Let the copy engine (TMA) fill the buffers of a kernel that has products, with no registers in between.

    a = load; buffer = a   becomes   buffer = bulk load
    """
    flow, indexer = Dataflow(graph), Indexer(graph)
    refusals, found = [], False
    for store in flow.find(ops.StoreLDSTile) if flow.find(ops.TensorContraction) else ():
        tile, buffer = (graph.mapper.need(store, role) for role in (dims.MacroTile, dims.LDS))
        try:
            if (load := staged_load(flow, store)) is None:
                continue
            user = graph.mapper.need(load, dims.User)
            if graph.control[load].fill.constant != 0:
                raise NotApplicable(f"{graph.parameter_of(user).name} is not filled with zeros")
            _check_unmasked(indexer, load)
            tensor_mapping(indexer, user, buffer)
        except NotApplicable as refusal:
            refusals.append(str(refusal))
            continue
        _align(graph, buffer)
        replace_op(graph, store, [add_op(graph, ops.LoadTileDirect2LDS(), user=user, lds=buffer)])
        if flow.readers[tile] == [store]:
            remove_op(graph, load)
        found = True
    if not found:
        raise NotApplicable("; ".join(dict.fromkeys(refusals)) or "no loaded tile is staged for a product")


@tile_level_pass
def stage_stores(graph: KernelGraph) -> None:
    """Send results through shared memory to the copy engine, since a matrix unit's layout stores poorly.

    store c   becomes   wait until a buffer is free; buffer = c; bulk store buffer
    """
    if not any(graph.control[op].instruction for op in graph.control.find(ops.TensorContraction)):
        raise NotApplicable("no result comes from a matrix unit")
    flow, refusals = Dataflow(graph), []
    stores = flow.find(ops.StoreTiled)
    room = room_beside_stages(flow)
    for store in stores:
        try:
            room -= _stage_store(flow, store, room)
        except NotApplicable as refusal:
            refusals.append(str(refusal))
    if len(refusals) == len(stores):
        raise NotApplicable("; ".join(dict.fromkeys(refusals)) or "the kernel stores no tile")
    append(graph, graph.root, [add_op(graph, ops.Wait(ops.Queue.STORE))])


def _stage_store(flow: Dataflow, store: int, room: int) -> int:
    """Gives the bytes of shared memory that it took."""
    graph, indexer = flow.graph, Indexer(flow.graph)
    user, tile = (graph.mapper.need(store, role) for role in (dims.User, dims.MacroTile))
    parameter, shape, tensor = graph.parameter_of(user), graph.shape(tile), flow.storage(user)
    _check_unmasked(indexer, store)
    if flow.writers[tensor] != [store] or flow.readers[tensor]:
        raise NotApplicable(f"{parameter.name} is accessed in other places too")
    along = indexer.contiguous_axis(user)
    if along is None or min(shape) == 1:
        raise NotApplicable(f"the tile of {parameter.name} has no contiguous rows")
    in_parts = getattr(graph.control[flow.parent[store]], "unroll", False)
    slots = 2 if in_parts and graph.kernel.resident == 1 else 1  # another workgroup hides the wait as well
    if (size := slots * math.prod(shape) * parameter.dtype.bytes) > room:
        raise NotApplicable(f"shared memory has no room for a tile of {parameter.name}")
    buffer = add_buffer(graph, f"{parameter.name}_shared", shape, parameter.dtype, along)
    swizzle_buffer(graph, buffer, along)
    tensor_mapping(indexer, user, buffer, storing=True)
    _align(graph, buffer)
    sequence = [add_op(graph, ops.Wait(ops.Queue.STORE, slots - 1))]
    if slots > 1:
        slot = graph.coordinates.add(dims.VGPR(DType.I32, size=slots, name=f"{parameter.name}_slot"))
        add_slots(graph, buffer, slot)
        prepend(graph, graph.root, [add_op(graph, ops.Assign(ZERO), dest=slot)])
        sequence.append(add_op(graph, ops.Assign((ref(slot) + 1) % slots), dest=slot))
    sequence.append(add_op(graph, ops.StoreLDSTile(), tile=tile, lds=buffer))
    sequence.append(add_op(graph, ops.StoreTileFromLDS(atomic=graph.control[store].atomic), lds=buffer, user=user))
    replace_op(graph, store, [*sequence, add_op(graph, ops.Commit(ops.Queue.STORE))])
    return size


@tile_level_pass
def coalesce_stores(graph: KernelGraph) -> None:
    """Send a matrix unit's results through shared memory, where no copy engine can take their rows.

    store c   becomes   buffer = c; rows = buffer; store rows, with neighbouring lanes side by side
    """
    if not any(graph.control[op].instruction for op in graph.control.find(ops.TensorContraction)):
        raise NotApplicable("no result comes from a matrix unit")
    if graph.coordinates.find(edges.Layout):
        raise NotApplicable("the tiles already have layouts")
    flow, indexer, found = Dataflow(graph), Indexer(graph), False
    room = room_beside_stages(flow)
    for store in flow.find(ops.StoreTiled):
        user, tile = (graph.mapper.need(store, role) for role in (dims.User, dims.MacroTile))
        parameter, shape, along = graph.parameter_of(user), graph.shape(tile), indexer.contiguous_axis(user)
        aligned = min(parameter.storage.alignment, parameter.storage.run * parameter.dtype.bytes) >= CHUNK
        size, source = math.prod(shape) * parameter.dtype.bytes, flow.definition(tile)
        passed_through = source and isinstance(graph.control[source], ops.LoadLDSTile)
        if (
            (aligned and target_of(graph).copy_engine)
            or along is None
            or min(shape) < 16
            or size > room
            or passed_through
        ):
            continue
        buffer = add_buffer(graph, f"{parameter.name}_shared", shape, graph.coordinates[tile].dtype, along)
        swizzle_buffer(graph, buffer, along)
        rows = graph.coordinates.add(graph.coordinates[tile])
        through = [
            add_op(graph, ops.StoreLDSTile(), tile=tile, lds=buffer),
            add_op(graph, ops.LoadLDSTile(), lds=buffer, tile=rows),
        ]
        insert_before(graph, store, through)
        graph.mapper.connect(store, rows, dims.MacroTile)
        room, found = room - size, True
    if not found:
        raise NotApplicable("no result is left for the threads to store, or shared memory has no room for it")


def lower_copy(graph: KernelGraph, copy: int) -> None:
    """Give a bulk copy its tensor map, and an unrolled loop over the tile's boxes."""
    user, buffer = (graph.mapper.need(copy, role) for role in (dims.User, dims.LDS))
    storing = isinstance(graph.control[copy], ops.StoreTileFromLDS)
    tensor_map, axes, along = tensor_mapping(Indexer(graph), user, buffer, storing)
    origin = [ZERO, ZERO]
    if (boxes := graph.shape(buffer)[along] // tensor_map.box[0]) > 1:
        box, loop = unrolled_loop(graph, boxes, "box")
        wrap(graph, copy, loop)
        origin[along] = ref(box) * tensor_map.box[0]
    indexer = Indexer(graph)
    start = indexer.address(buffer, [indexer.resolve(index) for index in origin]).offset
    update_op(graph, copy, tensor_map=tensor_map, origin=origin, start=start * graph.coordinates[buffer].dtype.bytes)
    for number, axis in enumerate(axes):
        graph.mapper.connect(copy, axis, dims.SubDimension, number)
