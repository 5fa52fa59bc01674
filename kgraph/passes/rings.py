"""Rings of buffers that the computing threads fill for themselves, where there is no copy engine.

A trip fills the slot that the trip before it used, so one barrier a trip orders everything.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kgraph.analysis.dataflow import Dataflow
from kgraph.dtypes import DType
from kgraph.errors import NotApplicable, PassError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import ZERO, Expr, ref
from kgraph.graph.indexing import Indexer
from kgraph.graph.kernel import KernelGraph
from kgraph.passes.counted import CountedLoop
from kgraph.passes.lookahead import addressing, move_early
from kgraph.passes.staging import staged_load
from kgraph.passes.widths import Runs
from kgraph.targets import target_of
from kgraph.transforms.arrangements import add_slots
from kgraph.transforms.editing import add_op, copy_op, copy_tree, insert_before, prepend, remove_op
from kgraph.transforms.loops import unrolled_loop


class Fill(NamedTuple):
    """A tile that each trip loads, and only stores to a buffer."""

    load: int
    store: int


def innermost_fills(flow: Dataflow) -> dict[int, list[Fill]]:
    """By loop: those that could run ahead, in the loops that have no other such loop inside."""
    graph, found = flow.graph, defaultdict[int, list[Fill]](list)
    for store in flow.find(ops.StoreLDSTile) if flow.find(ops.TensorContraction) else ():
        try:
            load, loop = staged_load(flow, store), flow.parent[store]
            if load and isinstance(graph.control[loop], ops.ForLoopOp):
                CountedLoop(flow, loop)
                addressing(flow, [load])
                found[loop] += [Fill(load, store)] * (flow.readers[graph.mapper.need(load, dims.MacroTile)] == [store])
        except (NotApplicable, PassError):
            continue
    outer = {op for loop, fills in found.items() if fills for op in flow.around(loop)}
    return {loop: fills for loop, fills in found.items() if fills and loop not in outer}


def add_ring(graph: KernelGraph, loop: int, fills: list[Fill], stages: int) -> None:
    if not graph.coordinates.find(edges.Layout):
        raise NotApplicable("the threads' shares of the tiles are not known yet; it runs after assign_layouts")
    _Ring(CountedLoop(Dataflow(graph), loop), fills, stages).build()


class _Ring:
    """A fill is an asynchronous copy where it can be. Otherwise it waits in registers for one more trip."""

    def __init__(self, loop: CountedLoop, fills: list[Fill], stages: int) -> None:
        self.loop, self.flow, self.graph, self.fills, self.stages = loop, loop.flow, loop.graph, fills, stages
        self.buffers = [self.graph.mapper.need(fill.store, dims.LDS) for fill in fills]
        widths = {fill: _copy_width(Indexer(self.graph), fill) for fill in fills}
        self.copied = {fill: width for fill, width in widths.items() if width}
        self.held = [fill for fill in fills if not widths[fill]]
        self.slot = self.graph.coordinates.add(dims.VGPR(DType.I32, size=stages, name="slot"))

    def build(self) -> None:
        graph, loop, ahead = self.graph, self.loop, self.stages - 1
        this_trip = (ref(loop.iterator) - loop.start) // loop.step
        prologue = [self._barrier()] if self._may_repeat() else []
        prologue += self._on_trip(ZERO, self.held, self._load)
        if ahead:
            early, filling = unrolled_loop(graph, ahead, "early")
            prepend(graph, filling, self._fill(ref(early)))
            prologue.append(filling)
            steps = [*self._wait(ahead - 1), self._barrier(), *self._fill(this_trip + ahead)]
        else:
            steps = [self._barrier(), *self._fill(this_trip), *self._wait(0), self._barrier()]
        for fill, buffer in zip(self.fills, self.buffers, strict=True):
            remove_op(graph, fill.load)
            remove_op(graph, fill.store)
            if ahead:
                add_slots(graph, buffer, self.slot)
        prepend(graph, loop.op, [*steps, *self._choose_slot(this_trip)])
        if prologue:
            insert_before(graph, loop.op, [start := add_op(graph, ops.Scope(), prologue)])
            move_early(graph, start)

    def _may_repeat(self) -> bool:
        outers = (self.graph.control[op] for op in self.flow.around(self.loop.op))
        return self.stages > 1 and any(isinstance(outer, ops.ForLoopOp | ops.DoWhileOp) for outer in outers)

    def _fill(self, number: Expr) -> list[int]:
        graph, stores = self.graph, [copy_op(self.graph, fill.store) for fill in self.held]
        return [
            *self._choose_slot(number),
            *self._on_trip(number, list(self.copied), self._copy),
            *[add_op(graph, ops.Commit(ops.Queue.COPY)) for _ in range(bool(self.copied))],
            *(self.loop.when(self.loop.at(number) < self.loop.stop, stores) if stores else ()),
            *self._on_trip(number + 1, self.held, self._load),
        ]

    def _on_trip(self, number: Expr, fills: Sequence[Fill], make: Callable[[Fill], int]) -> list[int]:
        """What `make` gives for each fill, with the addresses of another trip, if the loop has that trip."""
        if not fills:
            return []
        graph, index = self.graph, self.loop.at(number)
        body = [copy_tree(graph, op) for op in addressing(self.flow, [fill.load for fill in fills])]
        shifted = add_op(graph, ops.SetCoordinate(index), [*body, *map(make, fills)], dest=self.loop.trip)
        return self.loop.when(index < self.loop.stop, [shifted])

    def _load(self, fill: Fill) -> int:
        return copy_op(self.graph, fill.load)

    def _copy(self, fill: Fill) -> int:
        graph, copy = self.graph, copy_op(self.graph, fill.load)
        graph.control[copy] = ops.LoadTileAsync(width=self.copied[fill], mask=graph.control[copy].mask)
        graph.mapper.connect(copy, graph.mapper.need(fill.store, dims.LDS), dims.LDS)
        return copy

    def _choose_slot(self, number: Expr) -> list[int]:
        return [add_op(self.graph, ops.Assign(number % self.stages), dest=self.slot)] if self.stages > 1 else []

    def _wait(self, pending: int) -> list[int]:
        return [add_op(self.graph, ops.Wait(ops.Queue.COPY, pending))] if self.copied else []

    def _barrier(self) -> int:
        barrier = add_op(self.graph, ops.Barrier())
        for number, buffer in enumerate(self.buffers):
            self.graph.mapper.connect(barrier, buffer, dims.LDS, number)
        return barrier


def _copy_width(indexer: Indexer, fill: Fill) -> int:
    """The elements that a thread can copy at once, with no register in between; or 0."""
    load, store = (indexer.graph.control[op] for op in fill)
    if load != ops.LoadTiled(mask=load.mask, fill=load.fill) or load.fill.constant != 0 or store != ops.StoreLDSTile():
        return 0
    return min(Runs(indexer, op).widest(target_of(indexer.graph).copy_widths) for op in fill)
