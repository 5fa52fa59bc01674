"""A plan as a table of guards and launches. It is plain data, so using one needs neither sympy nor a graph.

Every number that depends on the arrays has a slot. The first slots take the arrays' lengths, strides and
misalignments, and the sizes that the caller gives. The others hold constants, or the results of `operations`.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from kgraph.dtypes import DType
from kgraph.files import read_cached, write_cached
from kgraph.runtime.arrays import ArraySpec
from kgraph.runtime.device import Box, Device
from kgraph.storage import WIDEST_ACCESS

Slot = int
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "stride": lambda stride, length: stride if length > 1 else WIDEST_ACCESS,  # an unused one suits every instruction
}
_binaries: dict[str, bytes] = {}  # by the names of their entries in the cache


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Gives a tuple of the items in these places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return (lambda items: (items[places[0]],)) if places else lambda items: ()


class Code(NamedTuple):
    """A compiled kernel, known by the hash of its binary."""

    name: str
    entry: str
    shared_bytes: int

    @classmethod
    def of(cls, binary: bytes, entry: str, shared_bytes: int) -> Code:
        _binaries[name := f"{hashlib.sha256(binary).hexdigest()}.code"] = binary
        return cls(name, entry, shared_bytes)

    @property
    def binary(self) -> bytes | None:
        """None if another process compiled it, and the cache has since lost it."""
        if self.name not in _binaries and (stored := read_cached(self.name)):
            _binaries[self.name] = stored
        return _binaries.get(self.name)

    def store(self) -> None:
        if not read_cached(self.name):
            write_cached(self.name, _binaries[self.name])

    def function(self, gpu: Device) -> Any:
        return _loaded(self, gpu)


@cache
def _loaded(code: Code, gpu: Device) -> Any:
    return gpu.load(_binaries[code.name], code.entry, code.shared_bytes)


class Source(NamedTuple):
    """What a kernel is passed: the number in a slot, one of the call's arguments, or an address in the workspace."""

    kind: str  # "address", "size", "int" or "float"
    argument: int | None  # its place among the parameters, after which comes the workspace
    slot: Slot  # the number, or the offset in the workspace; it holds 0 for any other argument


class Map(NamedTuple):
    source: Source
    box: Box
    sizes: tuple[Slot, ...]
    pitches: tuple[Slot, ...]  # the strides in bytes, but for the first axis, which is contiguous


class KernelLaunch(NamedTuple):
    name: str
    code: Code
    grid: tuple[Slot, ...]
    threads: int
    is_early: bool  # it may start before the kernel ahead of it has ended, and then waits for that by itself
    tensor_maps: tuple[Map, ...]
    arguments: tuple[Source, ...]

    @property
    def slots(self) -> list[Slot]:
        of_maps = (slot for x in self.tensor_maps for slot in (x.source.slot, *x.sizes, *x.pitches))
        return [*self.grid, *of_maps, *(x.slot for x in self.arguments)]


class Clear(NamedTuple):
    source: Source
    dtype: DType
    shape: tuple[Slot, ...]
    strides: tuple[Slot, ...]

    @property
    def slots(self) -> list[Slot]:
        return [self.source.slot, *self.shape, *self.strides]


class Allocated(NamedTuple):
    """A buffer, or an output that the caller leaves out."""

    name: str
    dtype: DType
    shape: tuple[Slot, ...]
    strides: tuple[Slot, ...]
    order: tuple[int, ...]
    storage: tuple[Any, ...]  # the fields of that for which the kernels were chosen
    starts_at_zero: bool

    @property
    def slots(self) -> list[Slot]:
        return [*self.shape, *self.strides]


class Table(NamedTuple):
    parameters: tuple[str, ...]
    given: tuple[str, ...]  # the tensors that the caller gives
    sizes: tuple[str, ...]  # and the sizes
    written: tuple[str, ...]
    may_alias: tuple[str, ...]
    defaults: tuple[tuple[str, float], ...]  # of scalars
    constants: tuple[Any, ...]  # for each slot after those of the inputs
    operations: tuple[tuple[str, Slot, Slot, Slot], ...]  # each with the slots of its result and of its operands
    guards: tuple[Slot, ...]
    symbols: tuple[tuple[str, Slot], ...]
    workspace_bytes: Slot
    allocated: tuple[Allocated, ...]
    steps: tuple[KernelLaunch | Clear, ...]

    def inputs(self, specs: Mapping[str, ArraySpec], sizes: Mapping[str, Any]) -> list[Any]:
        """The numbers in the first slots."""
        inputs: list[Any] = []
        for name in self.given:
            inputs += (*(spec := specs[name]).shape, *spec.strides, spec.misalignment)
        return inputs + [sizes[name] for name in self.sizes]

    def filled(self, inputs: list[Any]) -> list[Any] | None:
        """The number in each slot, if they meet every guard."""
        slots = [*inputs, *self.constants]
        for name, result, a, b in self.operations:
            slots[result] = OPERATIONS[name](slots[a], slots[b])
        return slots if all(map(slots.__getitem__, self.guards)) else None


_RECORDS: dict[str, Any] = {x.__name__: x for x in (Code, Source, Box, Map, KernelLaunch, Clear, Allocated, Table)}
_RECORDS |= {"DType": DType, "tuple": lambda *items: items}


def encoded(value: Any) -> Any:
    """A table as JSON's types. Each list starts with the name of what it stands for."""
    if isinstance(value, DType):
        return ["DType", value.value]
    return [type(value).__name__, *map(encoded, value)] if isinstance(value, tuple) else value


def decoded(value: Any) -> Any:
    return _RECORDS[value[0]](*[decoded(x) if type(x) is list else x for x in value[1:]])
