"""A table's steps on one GPU. Each turns a call's slots and addresses into what the driver takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from kgraph.errors import LimitError
from kgraph.runtime.arrays import ArraySpec, library_of
from kgraph.runtime.cuda import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, TensorMapEncoder
from kgraph.runtime.device import Device, Launch, grid_limits
from kgraph.runtime.tables import Clear, KernelLaunch, Source, picker

Step = tuple[Launch, Any, Any]
"""A function, and what it takes before the stream. None, in the first place, stands for the call's own arrays."""

_FIELDS = {"address": "Q", "size": "q", "int": "i4x", "float": "f4x"}  # each takes one word
_WORD = 8
_NOTHING: Step = (lambda *_: None), 0, 0


class Clearer:
    def __init__(self, step: Clear, gpu: Device) -> None:
        assert step.source.argument is not None, "an address is always an argument's"
        self.argument, self._offset, self._dtype, self._gpu = step.source.argument, step.source.slot, step.dtype, gpu
        self._shape, self._strides = picker(step.shape), picker(step.strides)

    def size(self, slots: list[Any]) -> int | None:
        """The tensor's bytes; or None if it has gaps, so that only its own library can clear it."""
        spec = ArraySpec(self._gpu.place, self._dtype, self._shape(slots), self._strides(slots))
        return size if not (size := spec.bytes) or spec.span == (0, size) else None

    def packed(self, slots: list[Any], raw: Sequence[Any], spare: Step | None) -> Step:
        if (size := spare[2] if spare and spare[1] else self.size(slots)) is None:
            return _clear_with_gaps, None, self.argument
        return (self._gpu.clear, raw[self.argument] + slots[self._offset], size) if size else _NOTHING


def _clear_with_gaps(arrays: Sequence[Any], number: int, stream: int) -> None:
    library_of(arrays[number]).clear(arrays[number])


class Launcher:
    """A kernel's arguments are packed into one block: a pointer to each, then the numbers, and then the tensor maps.

    They are picked from a call's values: its arguments, the `workspace`, the addresses within that, and the slots.
    """

    def __init__(self, step: KernelLaunch, workspace: int, gpu: Device) -> None:
        sources, maps = step.arguments, step.tensor_maps
        self._offsets = [x.slot for x in (*sources, *(m.source for m in maps)) if x.argument == workspace]

        def place(source: Source) -> int:
            if source.argument is None:
                return workspace + 1 + len(self._offsets) + source.slot
            return workspace + 1 + self._offsets.index(source.slot) if source.argument == workspace else source.argument

        self._name, self._gpu, self._numbers = step.name, gpu, picker([*map(place, sources)])
        self._launch = gpu.launcher(step.code.function(gpu), step.threads, step.code.shared_bytes, step.is_early)
        self._grid, self._limits = picker(step.grid), grid_limits(gpu.place.runtime, step.threads)
        self._maps = [(TensorMapEncoder(m.box), place(m.source), picker(m.sizes), picker(m.pitches)) for m in maps]
        pointers, for_maps = len(maps) + len(sources), len(maps) * TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT
        self._block = ctypes.c_void_p * (pointers + len(sources) + for_maps // _WORD)
        self._start, self._length = _WORD * pointers, _WORD * len(sources)
        self._write_pointers = struct.Struct(f"={pointers}Q").pack_into
        self._write_numbers = struct.Struct("=" + "".join(_FIELDS[x.kind] for x in sources)).pack_into

    def packed(self, slots: list[Any], raw: Sequence[Any], spare: Step | None) -> Step:
        """A `spare` step was packed for the same slots, and is written over."""
        if (step := spare or self._blank(slots)) is _NOTHING:
            return step
        block, values = step[1], [*raw]
        for offset in self._offsets:
            values.append(raw[-1] + slots[offset])
        values += slots
        try:
            self._write_numbers(block, self._start, *self._numbers(values))
        except OverflowError:  # ctypes, unlike struct, rounds a float to infinity
            numbers = [ctypes.c_float(x).value if isinstance(x, float) else x for x in self._numbers(values)]
            self._write_numbers(block, self._start, *numbers)
        if self._maps and not (spare and self._move_maps(block, values)):
            with self._gpu.current():
                for number, (encoder, address, sizes, pitches) in enumerate(self._maps):
                    encoder.write(block[number], values[address], sizes(slots), pitches(slots))
        return step

    def _blank(self, slots: list[Any]) -> Step:
        x, y, z = grid = self._grid(slots)
        if x > (limits := self._limits)[0] or y > limits[1] or z > limits[2]:
            raise LimitError(f"{self._name} would need a grid of {list(grid)}; the limit is {limits}. Use larger tiles")
        if x <= 0 or y <= 0 or z <= 0:
            return _NOTHING
        end = (start := ctypes.addressof(block := self._block()) + self._start) + self._length
        first = end + -end % TENSOR_MAP_ALIGNMENT
        maps = self._maps and range(first, first + TENSOR_MAP_BYTES * len(self._maps), TENSOR_MAP_BYTES)
        self._write_pointers(block, 0, *maps, *range(start, end, _WORD))
        return self._launch, block, grid

    def _move_maps(self, block: Any, values: list[Any]) -> bool:
        for number, (encoder, address, _, _) in enumerate(self._maps):
            if not encoder.move(block[number], values[address]):
                return False
        return True
