"""Giving the grid's tiles to workgroups."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kgraph.analysis.choices import asked_instruction
from kgraph.analysis.dataflow import Dataflow
from kgraph.analysis.loops import Range
from kgraph.analysis.unevenness import growing_axes, is_even
from kgraph.errors import LimitError, NotApplicable, PassError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import FALSE, ONE, Expr, as_expr, ceil_div, maximum, minimum, ref, symbol
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import MULTIPROCESSORS
from kgraph.passes.base import Handle, check_count, declares, named_dimension, tile_level_pass
from kgraph.passes.tiling.clusters import form_clusters
from kgraph.targets import target_of
from kgraph.targets.records import MatrixInstruction
from kgraph.transforms.editing import append, detach, update_dimension
from kgraph.transforms.loops import loop_over

_GROUP = 128  # threads
MOST_SUMS = 128  # in one thread
BAND = 16  # rows of tiles that are visited together


@declares(needs=["a target"], provides=["threads"])
@tile_level_pass
def distribute_workgroups(
    graph: KernelGraph, threads: int | None = None, resident: int = 1, cluster: int | None = None
) -> None:
    """Number the grid's tiles along one hardware axis, and choose how many threads a workgroup has.

    Grid i, Grid j   becomes   (i, j) -Flatten-> Workgroup

    Later passes leave registers and shared memory for `resident` workgroups on each multiprocessor.
    A `cluster` of workgroups shares the loads of products; or, in a kernel with none, the longest side of its tiles.
    """
    check_count("resident", resident, 8)
    if cluster not in (None, graph.kernel.cluster):
        form_clusters(graph, cluster)
    if graph.mapper.get(graph.root, dims.Workitem):
        raise NotApplicable("the kernel already has its workgroups and threads")
    target, coordinates = target_of(graph), graph.coordinates
    threads = default_threads(graph) if threads is None else threads
    if not isinstance(threads, int) or threads % target.wave_size or not 0 < threads <= target.max_threads:
        raise LimitError(f"threads must be a multiple of {target.wave_size} up to {target.max_threads}, not {threads}")
    target.check_cluster(graph.kernel.cluster)
    axes = [axis for axis in graph.launch_axes() if axis != graph.rank]
    if axes and all(isinstance(coordinates[axis], dims.Grid) for axis in axes):
        tiles = math.prod((as_expr(coordinates[axis].size) for axis in axes), start=ONE)
        workgroup = coordinates.add(dims.Workgroup(size=tiles, name="workgroup"))
        coordinates.add(edges.Flatten(), axes, [workgroup])
        launched = [workgroup, *graph.launch_axes()[len(axes) :]]
        graph.mapper.purge_op(graph.root)
        for number, axis in enumerate(launched):
            graph.mapper.connect(graph.root, axis, dims.Workgroup, number)
    graph.mapper.connect(graph.root, coordinates.add(dims.Workitem(size=threads)), dims.Workitem)
    graph.update_kernel(threads=threads, resident=resident)


def default_threads(graph: KernelGraph) -> int:
    """As the graph asks; or else as the first product and the accumulators need. Other kernels go by their tiles."""
    flow = Dataflow(graph)
    if products := flow.find(ops.TensorContraction):
        if asked := next(filter(None, (_threads_asked_by(flow, product) for product in products)), None):
            return asked
        sums = {graph.mapper.need(op, "dest") for op in products if graph.control[op].accumulate is not FALSE}
        largest = graph.mapper.need(products[0], "dest")
        rows, columns = graph.shape(largest)
        threads = threads_for(_units(flow, products[0]), rows, columns, sum(_elements(graph, x) for x in sums))
        threads *= 2 if threads == _GROUP and _suits_two_groups(flow, products) else 1
    elif tiles := flow.tiles():
        largest = max(tiles, key=lambda tile: (_elements(graph, tile), graph.coordinates[tile].thread_tile))
        carried = sum(_elements(graph, tile) for tile in tiles if len(flow.writers[tile]) > 1)
        held = max(_elements(graph, largest), (_elements(graph, largest) + carried) // 2)
        threads = _GROUP * min(8, 1 << (held // 8192).bit_length())
    else:
        return _GROUP
    if block := graph.coordinates[largest].thread_tile:  # more threads than blocks would only hold copies
        blocks = _elements(graph, largest) // math.prod(block)
        return max(graph.kernel.wave_size, min(threads, blocks & -blocks))
    return threads


def _suits_two_groups(flow: Dataflow, products: list[int]) -> bool:
    """Whether asynchronous products would overfill one group's registers with their results, and can each be halved."""
    graph = flow.graph

    def can_halve(product: int) -> bool:
        m, n = graph.shape(graph.mapper.need(product, "dest"))
        return any(unit.is_asynchronous and unit.groups(m, n, 2 * _GROUP) for unit in _units(flow, product))

    results = {graph.mapper.need(op, "dest") for op in products}
    return sum(_elements(graph, tile) for tile in results) > _GROUP * MOST_SUMS and all(map(can_halve, products))


def _elements(graph: KernelGraph, tile: int) -> int:
    return math.prod(graph.shape(tile))


def _units(flow: Dataflow, product: int) -> list[MatrixInstruction]:
    graph, request = flow.graph, asked_instruction(flow, product)
    target, dtype = target_of(graph), graph.coordinates[graph.mapper.need(product, "rhs")].dtype
    return target.instructions_called(request, dtype) if request else target.instructions_for(dtype)


def _threads_asked_by(flow: Dataflow, product: int) -> int | None:
    payload, (m, n) = flow.graph.control[product], flow.graph.shape(flow.graph.mapper.need(product, "dest"))
    if payload.wavefronts:
        return math.prod(payload.wavefronts) * flow.graph.kernel.wave_size
    counts = {
        each.threads * math.prod(payload.groups): each for each in _units(flow, product) if payload.groups != (1, 1)
    }
    return next((count for count, each in counts.items() if payload.groups in each.grids(m, n, count)), None)


def threads_for(units: Sequence[MatrixInstruction], rows: int, columns: int, sums: int = 0) -> int:
    """A group for each 64 rows; or else four wavefronts, or as many as the sums need or the tile has work for."""
    for unit in itertools.takewhile(lambda unit: not (unit.is_asynchronous and rows % unit.m == 0), units):
        if unit.is_asynchronous:
            continue
        most = 4 if max(sums, rows * columns) <= 4 * unit.threads * MOST_SUMS else 8
        for waves in (most, 4, 2, 1):
            if unit.groups(rows, columns, waves * unit.threads):
                return waves * unit.threads
    return _GROUP * (2 if rows % 128 == 0 else 3 if rows == 192 else 1)


def _tile_numbering(graph: KernelGraph) -> int:
    """The edge that flattens the grid."""
    coordinates = graph.coordinates
    for edge in coordinates.find(edges.Flatten):
        ends = coordinates[coordinates.inputs(edge)[0]], coordinates[coordinates.outputs(edge)[0]]
        if isinstance(ends[0], dims.Grid) and isinstance(ends[1], dims.Workgroup | dims.ForLoop):
            return edge
    raise NotApplicable("the kernel has no flattened grid; distribute_workgroups makes one from lang.grid")


def _shares_loads_along(graph: KernelGraph, row: int, column: int) -> bool:
    """A load that takes its row only through a scalar from a table, as an expert's weights do, counts as shared."""
    flow, axes = Dataflow(graph), {row, column}
    loads = flow.find((ops.LoadTiled, ops.LoadTileDirect2LDS))
    uses = {frozenset(_followed(flow, op) & axes or flow.sources(op) & axes) for op in loads}
    return {frozenset({row}), frozenset({column})} <= uses


def _followed(flow: Dataflow, load: int) -> set[int]:
    """What its address is worked out from, short of what is loaded or reduced."""
    found = list(flow.effects[load].reads)
    for tag in found:
        formulas = (op for op in flow.writers[tag] if isinstance(flow.graph.control[op], ops.Assign))
        found += {each for op in formulas for each in flow.effects[op].reads}.difference(found)
    return set(found)


@declares(needs=["threads"], precedes=["remapped tiles"])
@tile_level_pass
def group_tiles(graph: KernelGraph, rows: int = BAND, only_if_shared: bool = True) -> None:
    """Visit the last two grid axes in bands of `rows`, column by column, so that neighbours share cached tiles.

    (i, j) -Flatten-> id   becomes   (band, j, i within the band) -Flatten-> id

    Where no loads are shared, it can still start a band's long columns before its short ones.
    """
    check_count("rows", rows, 64)
    coordinates, numbering = graph.coordinates, _tile_numbering(graph)
    *outer, row, column = [0, *coordinates.inputs(numbering)]
    if not row or (only_if_shared and not _shares_loads_along(graph, row, column)):
        raise NotApplicable("no loads are shared along both of the last two grid axes")
    height, width = (as_expr(coordinates[axis].size) for axis in (row, column))
    band = coordinates.add(dims.Grid(size=ceil_div(height, rows), name="band"))
    in_full_band = coordinates.add(dims.Adhoc("in_full_band", size=rows))
    in_band = coordinates.add(dims.Adhoc("in_band", size=minimum(height - ref(band) * rows, rows)))
    rest = coordinates.add(dims.Adhoc("in_band_tiles", size=width * rows))
    plane = coordinates.add(dims.Grid(size=height * width, name="plane"))
    coordinates.relink(numbering, inputs=[*outer[1:], plane])
    coordinates.add(edges.Flatten(), [band, rest], [plane])
    coordinates.add(edges.Flatten(), [column, in_band], [rest])
    coordinates.add(edges.Tile(), [row], [band, in_full_band])
    coordinates.add(edges.PassThrough(), [in_full_band], [in_band])


@tile_level_pass
def remap_workgroups(
    graph: KernelGraph, order: Sequence[Handle] = (), reverse: Sequence[Handle] = (), interleave: int = 1
) -> None:
    """Change which workgroup takes which tile. Workgroups are never ordered, so any one-to-one map is legal.

    (i, j) -Flatten-> id   becomes, with order=("j", "i"),   (j, i) -Flatten-> id

    `order` lists every grid axis, the slowest first, and the axes in `reverse` count down. Hardware that deals ids
    out to `interleave` caches in turn then gives each cache a run of neighbouring tiles.
    """
    check_count("interleave", interleave, 1024)
    coordinates, numbering = graph.coordinates, _tile_numbering(graph)
    axes = coordinates.inputs(numbering)
    ordered, reversed_axes = (
        [named_dimension(graph, name, axes, "grid axis") for name in ([names] if isinstance(names, Handle) else names)]
        for names in (order, reverse)
    )
    if ordered and sorted(ordered) != sorted(axes):
        raise PassError(f"order must name each of {', '.join(map(coordinates.describe, axes))} once")
    if ordered in ([], axes) and not reversed_axes and interleave == 1:
        raise NotApplicable("the order, reverse and interleave that were given change nothing")

    def source_of(axis: int, name: str, formula: Callable[[Expr, Expr], Expr]) -> int:
        size = as_expr(coordinates[axis].size)
        source = coordinates.add(dims.Grid(size=size, name=name))
        coordinates.add(edges.Lookup(formula(edges.operand(0), size)), [axis], [source])
        return source

    def dealt(number: Expr, tiles: Expr) -> Expr:
        cache = number % interleave
        return cache * (tiles // interleave) + minimum(cache, tiles % interleave) + number // interleave

    digits = [source_of(a, "countdown", lambda i, n: n - 1 - i) if a in reversed_axes else a for a in ordered or axes]
    if interleave > 1:
        tiles = math.prod((as_expr(coordinates[digit].size) for digit in digits), start=ONE)
        tile = coordinates.add(dims.Grid(size=tiles, name="tile_number"))
        coordinates.add(edges.Flatten(), digits, [tile])
        digits = [source_of(tile, "dealt", dealt)]
    coordinates.relink(numbering, inputs=digits)


@declares(needs=["threads"], precedes=["remapped tiles"])
@tile_level_pass
def start_long_tiles_first(graph: KernelGraph, rows: int = 8) -> Any:
    """Count down along any grid axis on which a loop grows longer, so that the launch ends with its shortest tiles.

    (h, i) -Flatten-> id   becomes, in causal attention,   (h // rows, last - i, h % rows) -Flatten-> id

    Unless group_tiles has bands to make, so many `rows` of the grid start their long tiles together.
    """
    axes = graph.coordinates.inputs(_tile_numbering(graph))
    if not (growing := sorted(growing_axes(graph).intersection(axes))):
        raise NotApplicable("no loop grows longer along a grid axis")
    is_banded = len(axes) > 1 and axes[-1] in growing and not _shares_loads_along(graph, *axes[-2:])
    reversed_ = remap_workgroups(graph, reverse=growing)
    return group_tiles(reversed_, rows, only_if_shared=False) if is_banded else reversed_


@declares(needs=["threads"], provides=["remapped tiles"])
@tile_level_pass
def remap_for_dies(graph: KernelGraph) -> Any:
    """Give each die of a chip (an XCD) a run of neighbouring tiles, since each has an L2 cache of its own.

    tile = id   becomes   tile = id % dies * (tiles / dies) + id // dies
    """
    target = target_of(graph)
    if target.dies == 1:
        raise NotApplicable(f"{target.name} has one L2 cache")
    return remap_workgroups(graph, interleave=target.dies)


@declares(needs=["threads", "TMA loads"], provides=["a loop over tiles"], precedes=["rings"])
@tile_level_pass
def persist(graph: KernelGraph, only_with_copies: bool = False, only_if_even: bool = False) -> None:
    """Launch only as many workgroups as run at once, and let each loop over tiles.

    body(Workgroup)   becomes   for tile in range(Workgroup, tiles, workgroups): body(tile)

    Tiles are then dealt out in a fixed order, which suits only those of equal work.
    """
    coordinates, numbering = graph.coordinates, _tile_numbering(graph)
    (workgroup,) = coordinates.outputs(numbering)
    if not isinstance(coordinates[workgroup], dims.Workgroup) or coordinates.find(dims.MBarrier):
        raise NotApplicable("the grid is already persistent, or its copies are already pipelined")
    if only_with_copies and not graph.control.find(ops.LoadTileDirect2LDS):
        raise NotApplicable("there are no bulk copies to overlap with the previous tile")
    if only_with_copies and graph.control.find(ops.AllReduce):
        raise NotApplicable("the next tile's copies would wait for the cluster")
    if only_if_even and not is_even(graph):
        raise NotApplicable("its tiles have unequal work, which the hardware shares out better")
    tiles, resident = coordinates[workgroup].size, symbol(MULTIPROCESSORS) * graph.kernel.resident
    resident = maximum(resident // graph.kernel.cluster, 1) if graph.rank else resident
    tile, loop = loop_over(graph, Range(ref(workgroup), tiles, resident), tiles, "tile")
    coordinates.relink(numbering, outputs=[tile])
    update_dimension(graph, workgroup, size=minimum(tiles, resident))
    append(graph, loop, [detach(graph, op) for op in graph.control.section(graph.root)])
    append(graph, graph.root, [loop])
