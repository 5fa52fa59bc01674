"""Convolution with one channel in each group. Nothing is summed over channels, so the matrix units are no help.

A tile has pixels down it and channels across, and the threads multiply it element by element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kgraph import lang
from kgraph.graph.sizes import Size
from kgraph.kernels.conv import Windows, boxed, boxed_length, digits
from kgraph.kernels.products import Declarations, Tensors, TileProgram
from kgraph.lang.program import Declaration


class Depthwise(Windows):
    """Pixels of y by channels, summed over taps."""

    name = "depthwise"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names

    @property
    def taps(self) -> list[int]:
        return [axis.taps for axis in self.axes]

    def declared(self, name: str, kind: type[Declaration], packed: bool) -> Declarations:
        if packed and name == self.names[1]:
            return {f"{name}_packed": kind((math.prod(self.taps), self.groups), self.dtype)}
        return super().declared(name, kind, packed)

    def sizes(self) -> tuple[tuple[Size, ...], Size, Size, Size]:
        return (), boxed_length(self._pixels(self.roles[2]), self.box), self.groups, math.prod(self.taps)

    def _reached(self, pixels: Sequence[Any], taps: Sequence[Any]) -> tuple[list[Any], Any]:
        """The place in the left operand that each tap brings to these pixels, and whether it brings any."""
        return self._under(pixels, taps), True

    def total(
        self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, steps: Iterable[lang.Span]
    ) -> lang.Value:
        (image, *pixels), total, w = boxed(i, self._pixels(self.roles[2]), self.box), lang.zeros(i, j), self.names[1]
        for step in steps:
            for tap in (step.start + offset for offset in range(step.size)):
                place, reaches = self._reached(pixels, digits(tap, self.taps))
                weight = t[f"{w}_packed"][tap, j] if w in self.packed else t[w][j, 0, *digits(tap, self.taps)]
                source = self._load(t, self.roles[0], image, j, place, (tap < math.prod(self.taps)) & reaches)
                total += source.astype("f32") * weight
        return total

    def finish(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, total: lang.Value) -> None:
        image, *pixels = boxed(i, self._pixels(self.roles[2]), self.box)
        t[self.roles[2]][image, j, *pixels] = total + t["bias"][j] if self.bias else total


class DepthwiseData(Depthwise):
    """Pixels of x by channels, summed over taps."""

    name = "depthwise_data"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names[2], self.names[1], self.names[0]

    def _reached(self, pixels: Sequence[Any], taps: Sequence[Any]) -> tuple[list[Any], Any]:
        outputs, reaches = [], True
        for axis, pixel, tap in zip(self.axes, pixels, taps, strict=True):
            strided = pixel - axis.under(0, tap)
            outputs, reaches = [*outputs, strided // axis.stride], (strided % axis.stride == 0) & reaches
        return outputs, reaches


class DepthwiseWeights(Depthwise):
    """Taps by channels, summed over pixels of y."""

    name = "depthwise_weights"

    @property
    def roles(self) -> tuple[str, str, str]:
        return self.names[2], self.names[0], self.names[1]

    def sizes(self) -> tuple[tuple[Size, ...], Size, Size, Size]:
        return (), math.prod(self.taps), self.groups, boxed_length(self._pixels(self.names[2]), self.box)

    def total(
        self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, steps: Iterable[lang.Span]
    ) -> lang.Value:
        sums = [lang.zeros(math.prod(self.box), j) for _ in range(i.size)]
        for step in steps:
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
        tap, j = lang.grid(math.prod(self.windows.taps)), lang.grid(self.windows.groups, tile=128)
        t[f"{w}_packed"][tap, j] = t[w][j, 0, *digits(tap, self.windows.taps)]
