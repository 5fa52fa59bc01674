"""A table, filled in for arrays of known shapes and strides. A call then adds only their addresses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from threading import get_ident
from typing import Any

from kgraph.dtypes import DType
from kgraph.errors import ArgumentError
from kgraph.runtime import driver
from kgraph.runtime.arrays import ArraySpec, describe, has_only_dlpack, library_of, shared_stream
from kgraph.runtime.device import Place
from kgraph.runtime.overlaps import Overlaps
from kgraph.runtime.steps import Clearer, Launcher, Step
from kgraph.runtime.tables import Clear, KernelLaunch, Table, picker
from kgraph.storage import dense_strides, storage_fields

PreparedCall = Callable[[Sequence[Any], tuple[Any, ...]], None]
"""Takes every argument in order; and then the same again, with each array's address in its place."""
Packs = dict[Hashable, list[Step]]
"""The steps of the latest calls at one size, by their arguments. They are written over, so each thread has its own."""

WORKSPACE = "the workspace"  # no parameter can have this name
_MOST_PACKS = 2  # a loop that keeps its last result alternates; a model's addresses seldom come again
_is_lent = attrgetter("is_lent")


def kind_of(specs: Mapping[str, ArraySpec]) -> Hashable:
    """Arrays of one kind get the same kernels."""
    kind: list[Any] = []
    for name, (_, dtype, shape, strides, misalignment, _) in specs.items():
        kind += name, dtype, len(shape), storage_fields(shape, strides, dtype.bytes, misalignment)
    return tuple(kind)


def first_call(callers: Iterable[Caller], specs: Mapping[str, ArraySpec], sizes: Mapping[str, Any]) -> Call | None:
    """By the first table that takes these arrays. Each was made for arrays of their kind, and for such sizes."""
    for caller in callers:
        if slots := caller.filled(caller.table.inputs(specs, sizes)):
            return Call(caller, slots, specs)
    return None


class Caller:
    """A table on one GPU. It works out once whatever no size changes."""

    def __init__(self, table: Table, place: Place) -> None:
        self.table, self.place, self.gpu = table, place, driver.device(place)
        self.outputs = [x for x in table.allocated if x.name in table.parameters]
        self.first = table.parameters.index(table.given[0])  # the array whose library allocates, and has the stream
        self._allocated = [(picker(x.shape), picker(x.strides), x.dtype.bytes, x.storage) for x in table.allocated]
        self._steps: list[Launcher | Clearer] = []

    def filled(self, inputs: list[Any]) -> list[Any] | None:
        """The table's slots, if it serves these inputs. Its kernels are then loaded."""
        if (slots := self.table.filled(inputs)) is None:
            return None
        for shape, strides, item, storage in self._allocated:
            if storage_fields(shape(slots), strides(slots), item) != storage:  # another lowering might be quicker
                return None
        if not self._steps:
            if not all(step.code.binary for step in self.table.steps if isinstance(step, KernelLaunch)):
                return None
            self._steps = [*map(self._loaded, self.table.steps)]
        return slots

    def _loaded(self, step: KernelLaunch | Clear) -> Launcher | Clearer:
        workspace = len(self.table.parameters)
        return Clearer(step, self.gpu) if isinstance(step, Clear) else Launcher(step, workspace, self.gpu)

    def cleared_with_gaps(self, slots: list[Any]) -> list[str]:
        clearers = [step for step in self._steps if isinstance(step, Clearer)]
        return [self.table.parameters[step.argument] for step in clearers if step.size(slots) is None]

    def pack(self, slots: list[Any], raw: Sequence[Any], packs: Packs, key: Hashable) -> list[Step]:
        """`raw` has the arguments in order, and then the workspace, with each array's address in its place.

        The steps join the `packs` for these slots, and may take the memory of the oldest.
        """
        steps: list[Any] = packs.pop(next(iter(packs))) if len(packs) >= _MOST_PACKS else [None] * len(self._steps)
        for number, step in enumerate(self._steps):
            steps[number] = step.packed(slots, raw, steps[number])
        packs[key] = steps
        return steps


class Call:
    """`specs` has the tensors that the caller gives."""

    def __init__(self, caller: Caller, slots: list[Any], specs: Mapping[str, ArraySpec]) -> None:
        self.caller, self.table, self.slots, self._specs = caller, caller.table, slots, specs
        self._workspace_bytes, self._is_lent = slots[caller.table.workspace_bytes], any(map(_is_lent, specs.values()))
        self._packs: dict[int, Packs] = {}

    @property
    def values(self) -> dict[str, Any]:
        """Of the plan's symbols."""
        return {name: self.slots[slot] for name, slot in self.table.symbols}

    def run(self, given: dict[str, Any], raw: dict[str, Any], workspace: Any = None) -> None:
        """Arguments go by name, and `given` gains the outputs that it lacks. In `raw`, an array is its address."""
        table = self.table
        for output in self.caller.outputs:
            library, shape = library_of(like := given[table.given[0]]), tuple([self.slots[x] for x in output.shape])
            given[output.name] = array = library.empty_in_order(like, shape, output.dtype, output.order)
            raw[output.name] = library.address(array)
            if output.starts_at_zero:
                library.clear(array)
        self([given[name] for name in table.parameters], tuple([raw[name] for name in table.parameters]), workspace)

    def __call__(self, arguments: Sequence[Any], raw: tuple[Any, ...], workspace: Any = None) -> None:
        caller, is_lent = self.caller, self._is_lent
        library = library_of(like := arguments[caller.first])
        if self._workspace_bytes and workspace is None:
            workspace = library.empty(like, (self._workspace_bytes,), DType.U8)
            raw = (*raw, library.address(workspace))
        elif self._workspace_bytes:
            raw = (*raw, workspace_address(workspace, self._workspace_bytes, caller.place))
            is_lent = is_lent or has_only_dlpack(workspace)
        steps = (packs := self._packs.setdefault(get_ident(), {})).get(raw) or self._checked_steps(raw, packs)
        stream = self._shared_stream(arguments, workspace) if is_lent else library.stream(caller.place)
        for launch, packed, extent in steps:
            launch(arguments if packed is None else packed, extent, stream)
        if is_lent:  # DLPack has no way to make the arrays' own streams wait for this one
            caller.gpu.synchronize(stream)

    def _shared_stream(self, arguments: Sequence[Any], workspace: Any) -> int:
        tensors = {*self.table.given, *self.table.written}
        arrays = {name: x for name, x in zip(self.table.parameters, arguments, strict=True) if name in tensors}
        arrays |= {WORKSPACE: workspace} if self._workspace_bytes else {}
        return shared_stream(arrays, (*self.table.written, WORKSPACE), self.caller.place)

    @cached_property
    def _overlaps(self) -> Overlaps:
        specs = {name: self._specs[name] for name in self.table.given}
        if self._workspace_bytes:
            specs[WORKSPACE] = ArraySpec(self.caller.place, DType.U8, (self._workspace_bytes,), (1,))
        return Overlaps(specs, [x for x in (*self.table.written, WORKSPACE) if x in specs], self.table.may_alias)

    def _checked_steps(self, raw: tuple[Any, ...], packs: Packs) -> list[Step]:
        """`raw` ends with the workspace, if there is one."""
        self._overlaps.check(dict(zip((*self.table.parameters, WORKSPACE), raw, strict=False)))
        for name in self.caller.cleared_with_gaps(self.slots) if self._is_lent else ():
            if self._specs[name].is_lent:
                raise ArgumentError(
                    f"{name} is cleared and came by DLPack, so its array must have no gaps or negative strides"
                )
        has_zero = 0 in raw and any(type(x) is float and not x for x in raw)  # as keys, 0.0 and -0.0 are one
        whole = raw if self._workspace_bytes else (*raw, 0)
        return self.caller.pack(self.slots, whole, packs, object() if has_zero else raw)


def workspace_address(workspace: Any, size: int, place: Place) -> int:
    spec, address = describe(workspace)
    if (
        spec.device != place
        or spec.bytes < size
        or spec.misalignment
        or tuple(spec.strides) != dense_strides(spec.shape)
    ):
        raise ArgumentError(f"workspace must be a contiguous, aligned array of {size} bytes, beside the other arrays")
    return address
