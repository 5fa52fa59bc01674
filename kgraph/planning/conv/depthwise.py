"""Sizing the kernels of a depthwise convolution. Registers decide: a thread takes as many results as it can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kgraph.graph.parameters import WIDEST_ACCESS, Storage
from kgraph.graph.sizes import tile_count
from kgraph.planning.conv.problem import Conv, Direction
from kgraph.planning.gemm.config import MAX_SPLITS, Config
from kgraph.planning.gemm.workload import Workload
from kgraph.targets.records import Target

_THREADS = 128
_MOST_SUMS = 72  # of the weights' gradient, in a thread
_MOST_UNROLLED_TAPS, _MOST_TAPS_DOWN = 25, 64
_MOST_PIXELS = 16  # in a box


def is_depthwise(p: Conv) -> bool:
    return p.groups > 1 and p.groups == p.c == p.k and p.filter[0] <= _MOST_TAPS_DOWN


@dataclass(frozen=True, kw_only=True)
class DepthwiseWorkload(Workload):
    box: tuple[int, ...]
    channels_last: bool

    def counts(self, columns: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        m, n, k = super().counts(columns)
        return (m, n, k) if self.can_split else (-(-self.m * n // columns["tile_m"]), 1, k)


def depthwise_workload(dense: Workload, p: Conv, x: Storage, target: Target) -> DepthwiseWorkload:
    """`dense` has the operands. A thread takes as many neighbouring channels as one load brings."""
    channels_last = x.contiguous_axis == 1
    run = math.gcd(x.run, max(1, min(x.alignment, WIDEST_ACCESS) // p.dtype.bytes)) if channels_last else 1
    is_summed, is_wide = p.direction is Direction.BACKWARD_WEIGHTS, run > 2
    lengths = p.size if p.direction is Direction.BACKWARD_DATA else p.out_size
    taps = math.prod(p.filter)
    unrolled = _unrolled_taps(p, run)
    box = _box(p, lengths, is_wide, channels_last, unrolled > p.filter[0])
    boxes = math.prod(map(tile_count, lengths, box))
    resident = (2 if is_summed else 3) if is_wide else 5

    def summing(width: int) -> Config:
        tile = unrolled, width, _THREADS * run // width
        down, across, trips = map(tile_count, (taps, p.groups, p.n * boxes), tile)
        workgroups = target.multiprocessors * resident * (1 if channels_last else 2)
        return Config(tile, 1, max(1, min(workgroups // (down * across), trips // 2, MAX_SPLITS)))

    if is_summed:
        widths = sorted((32, 64, 16), key=lambda width: -p.groups % width > p.groups // 8) if channels_last else [1]
        batch, m, k, configs = 1, taps, p.n * boxes, list(map(summing, widths))
    else:
        batch, m, k = p.n, boxes, taps // p.filter[0]
        configs = [Config((_THREADS, run, unrolled // p.filter[0]), 1, packed="b" * channels_last)]
    general = replace(dense, batch=batch, m=m, n=p.groups, k=k, can_pack=True, can_split=is_summed, can_stream=False)
    fields: dict[str, Any] = vars(general) | {"elementwise": tuple(configs), "resident": resident}
    return DepthwiseWorkload(**fields, box=(1, *box), channels_last=channels_last)


def _unrolled_taps(p: Conv, run: int) -> int:
    """Those of one trip: whole columns down the first axis, where they fit."""
    down, taps = p.filter[0], math.prod(p.filter)
    if p.direction is Direction.BACKWARD_WEIGHTS:
        return next(n for n in (taps, down, 8) if n <= min(_MOST_UNROLLED_TAPS, _MOST_SUMS // run))
    return down * p.filter[-1] if p.rank > 1 and down * p.filter[-1] <= _MOST_UNROLLED_TAPS else down


def _box(p: Conv, lengths: tuple[int, ...], is_wide: bool, channels_last: bool, shares_columns: bool) -> list[int]:
    """It is long down the first axis. Along the last it is short, so that a wavefront's accesses stay close."""
    is_data, box = p.direction is Direction.BACKWARD_DATA, [1] * p.rank
    is_full = is_wide and p.direction is not Direction.BACKWARD_WEIGHTS  # each pixel then takes a run of registers
    if (is_data and p.stride[-1] == 2) or (shares_columns and not is_full) or p.rank == 1:
        box[-1] = 2
    if p.rank > 1 or channels_last:
        spread = p.stride[0] * (p.stride[-1] if is_wide and box[-1] > 1 else 1) if not is_data else 1  # of its loads
        longest = max(1, _MOST_PIXELS // (math.prod(box[1:]) * (1 + is_full) * spread))
        unit = p.stride[0] if is_data and p.stride[0] <= longest else 1
        box[0] = tile_count(lengths[0], tile_count(lengths[0], longest // unit * unit) * unit) * unit
    return box
