"""Reading a tile's layout, the subgraph from (thread, register) to tile position."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgraph.errors import GraphError
from kgraph.graph import edges, ops
from kgraph.graph.coordinates import Solver
from kgraph.graph.evaluate import evaluate
from kgraph.graph.expr import ZERO, Expr, symbol
from kgraph.graph.indexing import ELEMENT, LANE, WAVE, Address, Indexer, at_position


class TileLayout:
    """`position` and `replica` are expressions in the wavefront, the lane and the register (`element`)."""

    def __init__(self, indexer: Indexer, tile: int) -> None:
        coordinates = indexer.graph.coordinates
        links = coordinates.incoming(tile, edges.Layout)
        if not links and coordinates.find(edges.Layout):
            raise GraphError(
                f"{coordinates.describe(tile)} has no layout, though others have, and passes.assign_layouts lays out "
                "all tiles or none. Give it an edges.Layout too, or leave them all out and choose with set_tile"
            )
        if not links:
            raise GraphError(f"{coordinates.describe(tile)} has no layout; passes.assign_layouts gives it one")
        self._indexer, self._tile = indexer, tile
        *self._axes, self._element, replica = coordinates.inputs(links[0])
        self.shape = indexer.graph.shape(tile)
        self.registers: int = coordinates[self._element].size
        self.threads: int = self.shape[0] * self.shape[1] * coordinates[replica].size // self.registers
        self.element = symbol(ELEMENT, lo=0, hi=self.registers - 1)
        row, column, self.replica = (
            indexer.index(tag, {self._element: self.element}) if coordinates[tag].size > 1 else ZERO
            for tag in (*self._axes, replica)
        )
        self.position = (row, column)

    def everywhere(self) -> dict[Any, Any]:
        """Values for `evaluate` that span [thread, register]."""
        wave, lane = np.divmod(np.arange(self.threads)[:, None], self._indexer.wave_size)
        return {WAVE: wave, LANE: lane, ELEMENT: np.arange(self.registers)[None, :]}

    def table(self) -> np.ndarray:
        """The position that each register of each thread holds, as [axis, thread, register]."""
        spread = (self.threads, self.registers)
        return np.stack([np.broadcast_to(evaluate(index, self.everywhere()), spread) for index in self.position])

    def thread_address(self, address: Address, transfer: ops.Transfer) -> Address:
        """In terms of the thread and its first register. Of the threads that hold one element, the first stores it.

        Where a wavefront moves matrices, lane 8m + r names line r of matrix m. That line starts in lane 4r; or, if it
        is turned, in a half of lane r // 2. Where 16 lanes transpose lines, lane 4r + q names quarter q of line r.
        """
        offset, valid = address.substitute(at_position(self.position))
        if transfer.turned and not transfer.as_matrices:
            lane = self._indexer.lane
            offset = offset.substitute({ELEMENT: self.element + lane % 16 // 4, LANE: lane // 16 * 16 + lane % 4 * 4})
        elif transfer.as_matrices:
            matrix, line = self._indexer.lane // 8, self._indexer.lane % 8
            first = self.element + matrix * (transfer.width // 4)
            holder = (first + line % 2, line // 2) if transfer.turned else (first, line * 4)
            offset = offset.substitute(dict(zip((ELEMENT, LANE), holder, strict=True)))
        return Address(offset, valid if isinstance(transfer, ops.Load) else valid & self.replica.equals(0))

    def register_at(self, place: Sequence[Expr], over: dict[Any, Any] | None) -> Expr:
        """The register in which a thread holds `place`, which must be the same in every thread.

        `over` gives the values of `place`'s leaves, as `everywhere` does. Any other leaf is a loop's trip.
        Without it, other threads may hold the element. Axes of length 1 are broadcast.
        """
        place = [index if size > 1 else ZERO for index, size in zip(place, self.shape, strict=True)]
        coordinates = self._indexer.graph.coordinates
        first_thread = {
            axis: index.substitute({WAVE: 0, LANE: 0}) for axis, index in zip(self._axes, place, strict=True)
        }
        register = Solver(coordinates, first_thread, ("forward",)).index(self._element) if self.registers > 1 else ZERO
        if over is None:
            return register
        trips = [leaf for leaf in place[0].leaves | place[1].leaves if leaf.data not in over]
        for values in itertools.product(*(range(int(leaf.hi) + 1) for leaf in trips)):
            known = over | {leaf.data: value for leaf, value in zip(trips, values, strict=True)}
            held = known | {ELEMENT: evaluate(register, known)}
            if any(np.any(evaluate(a, held) != evaluate(b, known)) for a, b in zip(self.position, place, strict=True)):
                raise GraphError(
                    f"the layout of {coordinates.describe(self._tile)} keeps elements in other threads than those "
                    "that use them; convert it through shared memory"
                )
        return register
