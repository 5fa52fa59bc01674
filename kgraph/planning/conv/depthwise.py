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
_MOST_HELD = 72  # weights, or their gradients, in a thread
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
    box = _box(p, lengths, is_wide, channels_last)
    boxes, taps = math.prod(map(tile_count, lengths, box)), math.prod(p.filter)
    resident = (2 if is_summed else 3) if is_wide else 5

    def fit(count: int) -> bool:
        return count <= _MOST_UNROLLED_TAPS and count * run <= _MOST_HELD

    def summing(width: int) -> Config:
        tile = next(filter(fit, (taps, p.filter[0], 8))), width, _THREADS * run // width
        down, across, trips = map(tile_count, (taps, p.groups, p.n * boxes), tile)
        workgroups = target.multiprocessors * resident * (1 if channels_last else 2)
        return Config(tile, 1, max(1, min(workgroups // (down * across), trips // 2, MAX_SPLITS)))

    if is_summed:
        widths = sorted((32, 64, 16), key=lambda width: -p.groups % width > p.groups // 8) if channels_last else [1]
        batch, m, k, configs = 1, taps, p.n * boxes, list(map(summing, widths))
    else:
        depth = p.filter[-1] if p.rank > 1 and fit(p.filter[0] * p.filter[-1]) else 1
        batch, m, k = p.n, boxes, taps // p.filter[0]
        configs = [Config((_THREADS, run, depth), 1, packed="b" * channels_last)]
    general = replace(dense, batch=batch, m=m, n=p.groups, k=k, can_pack=True, can_split=is_summed, can_stream=False)
    fields: dict[str, Any] = vars(general) | {"elementwise": tuple(configs), "resident": resident}
    return DepthwiseWorkload(**fields, box=(1, *box), channels_last=channels_last)


def _box(p: Conv, lengths: tuple[int, ...], is_wide: bool, channels_last: bool) -> list[int]:
    """It is long down the first axis. Along the last it is short, so that a wavefront's accesses stay close."""
    is_data = p.direction is Direction.BACKWARD_DATA
    box, most = [1] * p.rank, _MOST_PIXELS // 2 if is_wide else _MOST_PIXELS
    is_paired = not is_wide or p.direction is Direction.BACKWARD_WEIGHTS or (is_data and p.stride[-1] == 2)
    box[-1] = 2 if is_paired else 1
    if p.rank > 1 or channels_last:
        longest = most // math.prod(box[1:]) // (2 if p.stride[0] > 1 and not is_data else 1)
        unit = p.stride[0] if is_data and p.stride[0] <= longest else 1
        box[0] = tile_count(lengths[0], tile_count(lengths[0], longest // unit * unit) * unit) * unit
    return box
