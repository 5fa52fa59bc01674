"""Ordering the threads' accesses to the memory that they share."""

from __future__ import annotations

from typing import NamedTuple

from kgraph.analysis.dataflow import Dataflow
from kgraph.errors import NotApplicable
from kgraph.graph import dims, ops
from kgraph.graph.effects import Effects
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Access
from kgraph.passes.base import kernel_pass
from kgraph.transforms.editing import add_op, insert_before

Storages = frozenset[int]


class _Unsynced(NamedTuple):
    """What some thread may have done since the last barrier; and written since the last proxy fence."""

    read: Storages = frozenset()
    written: Storages = frozenset()
    unfenced: Storages = frozenset()

    def __or__(self, other: _Unsynced) -> _Unsynced:
        return _Unsynced(*(a | b for a, b in zip(self, other, strict=True)))


@kernel_pass
def insert_barriers(graph: KernelGraph) -> None:
    """Put a barrier between a write and any other use of a buffer or tensor, round a loop's back edge too.

    buffer = a; use buffer   becomes   barrier; buffer = a; barrier; use buffer

    A proxy fence goes before the barrier where a matrix unit or the copy engine is the next reader.
    """
    placer = _Placer(Dataflow(graph))
    if not placer.shared:
        raise NotApplicable("the threads hand nothing to each other through memory")
    placer.place(graph.root, _Unsynced())


class _Placer:
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.graph = flow, flow.graph
        self.shared = frozenset(tag for tag in list(flow.writers) if self._is_handed_over(tag))
        self.queued_reads = dict.fromkeys(ops.Queue, frozenset[int]())
        for op in flow.order:
            if queue := self._queue(op):
                self.queued_reads[queue] |= flow.effects[op].reads & self.shared

    def _is_handed_over(self, tag: int) -> bool:
        graph, writers = self.graph, self.flow.writers[tag]
        if isinstance(graph.coordinates[tag], dims.User):
            return (
                graph.parameter_of(tag).access is not Access.ACCUMULATE and len({*writers, *self.flow.readers[tag]}) > 1
            )
        return isinstance(graph.coordinates[tag], dims.LDS) and any(
            isinstance(graph.control[op], ops.Store) for op in writers
        )

    def _queue(self, op: int) -> ops.Queue | None:
        payload = self.graph.control[op]
        if isinstance(payload, ops.TensorContraction) and payload.instruction:
            return ops.Queue.MATRIX
        return ops.Queue.STORE if isinstance(payload, ops.StoreTileFromLDS) else None

    def place(self, op: int, state: _Unsynced) -> _Unsynced:
        """Add the barriers that `op` needs, and give the state after it."""
        control = self.graph.control
        payload, uses = control[op], Effects(*(side & self.shared for side in self.flow.combined([op])))
        if isinstance(payload, ops.Barrier):
            return _Unsynced(unfenced=state.unfenced)
        if payload == ops.Fence(ops.FenceKind.PROXY):
            return state._replace(unfenced=frozenset())
        if isinstance(payload, ops.Wait):  # the queue's reads last until here
            return state | _Unsynced(read=self.queued_reads[payload.queue])
        if control.sections(op) and uses.writes:
            after = self._through(op, state)
            if isinstance(payload, ops.ForLoopOp | ops.DoWhileOp):
                after |= self._through(op, after)
            return after | state
        inner = list(control.walk(op))
        fence = any(self._queue(o) and self.flow.effects[o].reads & state.unfenced for o in inner)
        if fence or uses.conflicts(Effects(state.read, state.written)):
            added = [add_op(self.graph, ops.Fence(ops.FenceKind.PROXY))] if fence else []
            insert_before(self.graph, op, [*added, add_op(self.graph, ops.Barrier())])
            state = _Unsynced(unfenced=frozenset() if fence else state.unfenced)
        waited = [self.queued_reads[control[o].queue] for o in inner if isinstance(control[o], ops.Wait)]
        return state | _Unsynced(uses.reads.union(*waited), uses.writes, uses.writes)

    def _through(self, op: int, entry: _Unsynced) -> _Unsynced:
        after = _Unsynced()
        for section in self.graph.control.sections(op).values():
            state = entry
            for inner in section:
                state = self.place(inner, state)
            after |= state
        return after
