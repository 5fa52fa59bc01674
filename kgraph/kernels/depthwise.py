"""Convolution with one channel in each group. Nothing is summed over channels, so the matrix units are no help.

A tile has pixels down it and channels across, and the threads multiply it element by element.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgraph import lang
from kgraph.graph.sizes import Size, tile_count
from kgraph.kernels.conv import Axis, Windows, boxed, boxed_length, digits
from kgraph.kernels.products import Steps
from kgraph.kernels.program import Declarations, Tensors, TileProgram
from kgraph.lang.program import Declaration


@dataclass(frozen=True)
class Depthwise(Windows):
    """Pixels of y by channels, summed over taps.

    Each pixel of a tile heads a `strip` of results down the first axis, which share most of the rows that they load.
    """

    strip: int = 1
    name = "depthwise"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names

    @property
    def taps(self) -> list[int]:
        return [axis.taps for axis in self.axes]

    def declared(self, name: str, kind: type[Declaration], packed: bool) -> Declarations:
        if packed and name == self.names[1]:
            return {f"{name}_packed": kind((*self.taps, self.groups), self.dtype)}
        return super().declared(name, kind, packed)

    @property
    def _strips(self) -> tuple[Size, ...]:
        images, rows, *rest = self._pixels(self.roles[2])
        return images, tile_count(rows, self.strip), *rest

    def sizes(self) -> tuple[tuple[Size, ...], Size, Size, Size]:
        return (), boxed_length(self._strips, self.box), self.groups, math.prod(self.taps[1:])

    def _source(self, axis: Axis, result: Any, tap: Any) -> tuple[Any, Any]:
        """The index that a tap brings to a result, and whether it brings any."""
        return axis.under(result, tap), True

    def _weights(self, t: Tensors, j: lang.Span, taps: Sequence[Any]) -> lang.Value:
        w = self.names[1]
        return t[f"{w}_packed"][*taps, j] if w in self.packed else t[w][j, 0, *taps]

    def total(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, steps: Steps) -> Any:
        (image, strip, *pixels), (down, *across) = boxed(i, self._strips, self.box), self.axes
        uses = defaultdict[int, list[tuple[int, int]]](list)  # of each row, counted from the first strip's
        for result, tap in itertools.product(range(self.strip), range(down.taps)):
            row, is_reached = self._source(down, result, tap)
            uses[row] += [(result, tap)] * is_reached
        advance = self._source(down, self.strip, 0)[0] - self._source(down, 0, 0)[0]
        totals = [lang.zeros(i, j) for _ in range(self.strip)]
        trips = lang.loop(steps.end, start=steps.first)
        for number in (k * steps.depth + offset for k in trips for offset in range(steps.depth)):
            taps, place, mask = digits(number, self.taps[1:])[: len(across)], list[Any](), number < self.sizes()[3]
            for index, is_reached in map(self._source, across, pixels, taps):
                place, mask = [*place, index], mask & is_reached
            weights = [self._weights(t, j, (tap, *taps)).astype("f32") for tap in range(down.taps)]
            for row in sorted(filter(uses.get, uses)):
                source = self._load(t, self.roles[0], image, j, (strip * advance + row, *place), mask)
                for result, tap in uses[row]:
                    totals[result] += source * weights[tap]
        return totals

    def finish(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, total: Any) -> None:
        (image, strip, *pixels), bias = boxed(i, self._strips, self.box), t["bias"][j] if self.bias else None
        for offset, row in enumerate(total):
            t[self.roles[2]][image, j, strip * self.strip + offset, *pixels] = row if bias is None else row + bias


class DepthwiseData(Depthwise):
    """Pixels of x by channels, summed over taps. A strip is a whole number of strides."""

    name = "depthwise_data"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names[2], self.names[1], self.names[0]

    def _source(self, axis: Axis, result: Any, tap: Any) -> tuple[Any, Any]:
        strided = result - axis.under(0, tap)
        return strided // axis.stride, strided % axis.stride == 0


class DepthwiseWeights(Depthwise):
    """Taps by channels, summed over pixels of y."""

    name = "depthwise_weights"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names[2], self.names[0], self.names[1]

    def sizes(self) -> tuple[tuple[Size, ...], Size, Size, Size]:
        return (), math.prod(self.taps), self.groups, boxed_length(self._pixels(self.names[2]), self.box)

    def total(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, steps: Steps) -> lang.Value:
        sums = [lang.zeros(math.prod(self.box), j) for _ in range(i.size)]
        for k in lang.loop(steps.end, start=steps.first):
            step = lang.Span(k * steps.depth, steps.depth)
            image, *pixels = boxed(step.along(0), self._pixels(self.names[2]), self.box)
            dy = self._load(t, self.names[2], image, j, pixels).astype("f32")
            for offset, partial in enumerate(sums):
                place = self._under(pixels, digits(i.start + offset, self.taps))
                partial += dy * self._load(t, self.names[0], image, j, place)
        total = lang.zeros(i, j)
        for offset, partial in enumerate(sums):
            total[...] = lang.where(i.rows == i.start + offset, partial.sum(0), total)
        return total

    def finish(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, total: lang.Value) -> None:
        t[self.names[1]][j, 0, *digits(i.indices, self.taps)] = total


@dataclass(frozen=True)
class TapsFirst(TileProgram):
    """Copies the weights to where each tap's channels lie side by side."""

    windows: Depthwise
    name = "pack_w"

    def declarations(self) -> Declarations:
        w = self.windows.names[1]
        return self.windows.declared(w, lang.In, False) | self.windows.declared(w, lang.Out, True)

    def body(self, t: Tensors) -> None:
        w = self.windows.names[1]
        taps, j = [lang.grid(count) for count in self.windows.taps], lang.grid(self.windows.groups, tile=128)
        t[f"{w}_packed"][*taps, j] = t[w][j, 0, *taps]
