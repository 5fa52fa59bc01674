"""A table's steps on one GPU. Each turns a call's slots and addresses into what the driver takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from kgraph.errors import LimitError
from kgraph.runtime.arrays import ArraySpec, library_of
from kgraph.runtime.cuda import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, TensorMapEncoder
from kgraph.runtime.device import Device, Launch
from kgraph.runtime.tables import Clear, KernelLaunch, picker

Step = tuple[Launch, Any, Any]
"""A function, and what it takes before the stream. None, in the first place, stands for the call's own arrays."""

_FIELDS = {"address": "Q", "size": "q", "int": "i4x", "float": "f4x"}  # each takes one word
_WORD = 8
_NOTHING: Step = (lambda *_: None), 0, 0


class Clearer:
    def __init__(self, step: Clear, gpu: Device) -> None:
        self._step, self._gpu, self._shape, self._strides = step, gpu, picker(step.shape), picker(step.strides)

    def packed(self, slots: list[Any], raw: Sequence[Any]) -> Step:
        spec = ArraySpec(self._gpu.place, self._step.dtype, self._shape(slots), self._strides(slots))
        _, number, offset = self._step.source
        assert number is not None, "an address is always an argument's"
        if not (size := spec.bytes):
            return _NOTHING
        if spec.span != (0, size):
            return _clear_with_gaps, None, number
        return self._gpu.clear, raw[number] + slots[offset], size


def _clear_with_gaps(arrays: Sequence[Any], number: int, stream: int) -> None:
    library_of(arrays[number]).clear(arrays[number])


class Launcher:
    """A kernel's arguments are packed into one block: a pointer to each, then the numbers, and then the tensor maps."""

    def __init__(self, step: KernelLaunch, gpu: Device) -> None:
        self._name, self._gpu, sources = step.name, gpu, step.arguments
        self._launch = gpu.launcher(step.code.function(gpu), step.threads, step.code.shared_bytes, step.is_early)
        self._grid, self._limits = picker(step.grid), gpu.grid_limits(step.threads)
        self._maps: list[Any] = [
            (TensorMapEncoder(m.box).write, picker(m.sizes), picker(m.pitches), *m.source[1:]) for m in step.tensor_maps
        ]
        self._numbers = picker([x.slot for x in sources])
        self._floats = [(n, x.argument) for n, x in enumerate(sources) if x.kind == "float"]
        self._added = [(n, x.argument) for n, x in enumerate(sources) if x.kind != "float" and x.argument is not None]
        pointers, for_maps = len(self._maps) + len(sources), len(self._maps) * TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT
        self._block = ctypes.c_void_p * (pointers + len(sources) + for_maps // _WORD)
        self._places = _WORD * pointers, _WORD * len(sources)
        self._write = struct.Struct(f"={pointers}Q" + "".join(_FIELDS[x.kind] for x in sources)).pack_into

    def packed(self, slots: list[Any], raw: Sequence[Any]) -> Step:
        x, y, z = grid = self._grid(slots)
        if x > (limits := self._limits)[0] or y > limits[1] or z > limits[2]:
            raise LimitError(f"{self._name} would need a grid of {list(grid)}; the limit is {limits}. Use larger tiles")
        if x <= 0 or y <= 0 or z <= 0:
            return _NOTHING
        numbers, block, (before, of_numbers) = [*self._numbers(slots)], self._block(), self._places
        for number, argument in self._added:
            numbers[number] += raw[argument]
        for number, source in self._floats:  # ctypes, unlike struct, overflows to infinity
            numbers[number] = ctypes.c_float(numbers[number] if source is None else raw[source]).value
        end = (start := ctypes.addressof(block) + before) + of_numbers
        maps = self._maps and self._written_maps(end + -end % TENSOR_MAP_ALIGNMENT, slots, raw)
        self._write(block, 0, *maps, *range(start, end, _WORD), *numbers)
        return self._launch, block, grid

    def _written_maps(self, first: int, slots: list[Any], raw: Sequence[Any]) -> Sequence[int]:
        place = first
        with self._gpu.current():
            for write, sizes, pitches, tensor, offset in self._maps:
                write(place, raw[tensor] + slots[offset], sizes(slots), pitches(slots))
                place += TENSOR_MAP_BYTES
        return range(first, place, TENSOR_MAP_BYTES)
