"""The shapes that a product's kernel can have on a target: tiles, with the threads and stages that fit them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kgraph.analysis.occupancy import REGISTERS_FOR_ADDRESSES, occupancy, shared_budget
from kgraph.dtypes import DType
from kgraph.graph.descriptors import LINE_BYTES
from kgraph.passes.workgroups import threads_for
from kgraph.planning.gemm.config import SMALLEST_STAGED
from kgraph.targets.records import Target

Columns = dict[str, np.ndarray]
_ROWS, _COLUMNS = (64, 128, 192, 256), (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_THREAD_TILE_SIDES = (32, 64, 128)
_MOST_STAGES, _THREAD_TILE_STAGES = 8, 2
_GROUP = 128


class Shape(NamedTuple):
    """Of the tile that is computed: for a swapped product, its rows run along n."""

    rows: int
    columns: int
    tile_k: int
    resident: int
    threads: int
    sums: int  # in each thread
    on_matrix_units: bool
    stages: int
    shared_bytes: int
    occupancy: int  # workgroups that fit a multiprocessor


@lru_cache(256)
def shapes(target: Target, dtype: DType, stored_bytes: int, tile: tuple[int, int, int] | None = None) -> Columns:
    """Every shape that fits; or, for a tile that is forced, its usual one."""
    found = (
        list(_fitting(target, dtype, stored_bytes))
        if tile is None
        else _with_stages(target, dtype, stored_bytes, *tile, 1)[:1]
    )
    return dict(zip(Shape._fields, np.array(found, np.int64).T, strict=True))


def _fitting(target: Target, dtype: DType, stored_bytes: int) -> Iterator[Shape]:
    line = LINE_BYTES // dtype.bytes
    if not any(instruction.dtype is dtype for instruction in target.instructions.values()):
        for rows, columns in itertools.product(_THREAD_TILE_SIDES, repeat=2):
            yield from _with_stages(target, dtype, stored_bytes, rows, columns, line, 1)
        return
    for rows, columns, lines, resident in itertools.product(_ROWS, _COLUMNS, (1, 2, 4), (1, 2)):
        for shape in _with_stages(target, dtype, stored_bytes, rows, columns, line * lines, resident):
            roomy = shape.sums <= (96 if shape.threads > 2 * _GROUP else 128) and shape.occupancy >= resident
            roomy &= columns // 2 + 32 <= target.registers // (
                resident * (shape.threads + _GROUP)
            )  # one instruction, at launch
            if roomy and shape.stages >= (3 if lines == 1 else 4) - (resident > 1 and lines > 1):
                yield shape


def _with_stages(
    target: Target, dtype: DType, stored_bytes: int, rows: int, columns: int, depth: int, resident: int
) -> Sequence[Shape]:
    """With as many stages as fit, and with half as many."""
    threads = _GROUP if resident > 1 else threads_for(rows)
    units = [each for each in target.instructions.values() if each.dtype is dtype]
    on_units = any(not (rows % each.m or columns % each.n or depth % each.k) for each in units)
    stage_bytes, staging = (
        (rows + columns) * depth * dtype.bytes,
        _staging_bytes(rows, columns, stored_bytes, resident) * on_units,
    )
    most = max(
        1,
        min(
            (shared_budget(target, resident) - staging) // stage_bytes,
            _MOST_STAGES if on_units else _THREAD_TILE_STAGES,
        ),
    )
    sums = -(-rows * columns // threads)

    def shape(stages: int) -> Shape:
        shared = stages * stage_bytes + staging
        registers = min(sums + REGISTERS_FOR_ADDRESSES, target.registers // (resident * (threads + _GROUP)))
        fits = occupancy(target, threads + _GROUP, registers, shared).workgroups
        return Shape(rows, columns, depth, resident, threads, sums, on_units, stages, shared, fits)

    return [shape(stages) for stages in (most, *[most // 2] * (resident == 1 and most > 1))]


def _staging_bytes(rows: int, columns: int, item: int, resident: int) -> int:
    """A result leaves through buffers of one line's width, if it can be cut so."""
    part, slots = math.gcd(columns, LINE_BYTES // item), 2 if resident == 1 else 1
    return rows * item * (slots * part if 16 <= part < columns else columns) * (rows * columns >= SMALLEST_STAGED)
