"""How a tensor lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgraph.dtypes import DType

WIDEST_ACCESS = 16


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class Storage:
    """How a tensor lies in memory, as far as it matters to the choice of instructions."""

    contiguous_axis: int | None = None  # the axis whose stride is 1
    alignment: int = 1  # bytes that divide the base address and every other stride
    run: int = 1  # elements that divide the length of the contiguous axis
    nonempty: bool = False
    short_axes: tuple[int, ...] = ()  # those whose strides are from 0 to SHORT_STRIDE_BYTES

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], dtype: DType, address: int = 0) -> Storage:
        """The most that can be assumed of one array."""
        return cls(*storage_fields(shape, strides, dtype.bytes, address))


def storage_fields(shape: Sequence[int], strides: Sequence[int], item: int, address: int = 0) -> tuple[Any, ...]:
    """Those of `Storage.of`, for elements of `item` bytes. A call at a new size compares them far sooner as a tuple."""
    unit, single, pitch = None, None, 0  # a power of two divides the other strides if it divides `pitch`
    for axis, length in enumerate(shape):
        if not length or (stride := strides[axis]) < 0:
            return None, 1, 1, False
        if length == 1:  # its stride is never used, so it can pass for contiguous or aligned
            single = axis
        elif stride == 1:
            unit, pitch = axis, pitch | (unit is not None)
        else:
            pitch |= stride
    if unit is None and (unit := single) is None:
        return None, 1, 1, bool(shape)
    return unit, math.gcd(WIDEST_ACCESS, address, pitch * item), math.gcd(WIDEST_ACCESS // item, shape[unit]), True
