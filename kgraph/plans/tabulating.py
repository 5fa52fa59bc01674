"""Making the table of a plan, from one call of it. The table serves every call that meets its guards."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

from kgraph.analysis.binding import checked_scalar
from kgraph.analysis.guards import assumed_of, measures, named_strides, size_guard
from kgraph.errors import ArgumentError, KGraphError
from kgraph.graph.descriptors import TensorMap
from kgraph.graph.expr import INT32_MAX, Expr, symbol
from kgraph.graph.indexing import stride_symbols, symbols_of
from kgraph.graph.ops import Kernel
from kgraph.graph.parameters import MULTIPROCESSORS, Parameter
from kgraph.graph.sizes import implied, solve
from kgraph.plans.binding import BoundLaunch
from kgraph.plans.execution import Execution
from kgraph.plans.slots import Names, Slots
from kgraph.plans.stage import Stage
from kgraph.runtime import driver
from kgraph.runtime.calls import kind_of
from kgraph.runtime.catalogue import Cell, Served
from kgraph.runtime.device import Box
from kgraph.runtime.launch import Executable, side_by_side
from kgraph.runtime.tables import Allocated, Clear, Code, KernelLaunch, Map, Slot, Source, Table
from kgraph.storage import storage_fields


class _Array(NamedTuple):
    shape: tuple[Slot, ...]
    strides: tuple[Slot, ...]
    misalignment: Slot


_foreseen = WeakSet[Stage]()


def table_of(call: Execution) -> Table:
    """Its kernels are lowered and compiled for this call's arrays and their GPU."""
    return _Tabulator(call).table()


def shared_table_of(call: Execution) -> Table:
    """For the one-call functions, whose stages nobody edits. Their plans for other sizes often have the same table."""
    stages, outline = tuple(map(call.stage_for, call.binding.launches)), (call.binding.outline, call.defaults)
    known = _tables(stages, call.device, kind_of(call.given), tuple(call.sizes))
    for other, table in known:
        if other == outline and table.filled(table.inputs(call.given, call.sizes)) is not None:
            return table
    known.append((outline, table := table_of(call)))
    return table


@lru_cache(256)
def _tables(*kind: object) -> list[tuple[Any, Table]]:
    return []


def tables_near(cell: Cell, others: Iterable[Cell], call_at: Callable[[Cell], Execution]) -> Served:
    """The table for a cell. If a kernel is new, also those of the other cells that need just the same kernels."""
    table = shared_table_of(call := call_at(cell))
    served, stages = [(table, [cell])], set(map(call.stage_for, call.binding.launches))
    for other in () if all(stage in _foreseen for stage in stages) else others:
        with contextlib.suppress(KGraphError):
            if other != cell and (near := call_at(other)).kernels == call.kernels:
                served.append((table if near.binding.outline == call.binding.outline else table_of(near), [other]))
    _foreseen.update(stages)
    return served


class _Tabulator:
    def __init__(self, call: Execution) -> None:
        self._call, self._binding, self._gpu = call, call.binding, driver.device(call.device)
        self._parameters = [p.name for p in call.binding.interface.signature.parameters]
        self._given = {name: call.given[name] for name in self._parameters if name in call.given}
        inputs = [x for spec in self._given.values() for x in (*spec.shape, *spec.strides, spec.misalignment)]
        self._slots, numbers = Slots([*inputs, *call.sizes.values()]), itertools.count()

        def take(count: int) -> tuple[Slot, ...]:
            return tuple(itertools.islice(numbers, count))

        self._arrays = {n: _Array(take(len(x.shape)), take(len(x.shape)), *take(1)) for n, x in self._given.items()}
        self._values = self._symbols(dict(zip(call.sizes, numbers, strict=False)))
        for name in self._given:
            if name in call.binding.interface.broadcast:
                self._arrays[name] = self._broadcast(self._arrays[name], self._shape(name))
        for name in (name for name in call.specs if name not in self._given):
            self._arrays[name] = self._dense(call.binding.declared[name])

    def table(self) -> Table:
        call, binding, slots, executables = self._call, self._binding, self._slots, []

        def lowered() -> Iterator[Executable]:
            for launch in binding.launches:
                executables.append(call.stage_for(launch)._built())
                yield executables[-1]

        codes = side_by_side(lambda executable: executable.code(self._gpu), lowered())
        compiled, steps = zip(executables, codes, strict=True), list[KernelLaunch | Clear]()
        for step in binding.steps:
            follows = bool(steps) and isinstance(steps[-1], KernelLaunch)
            steps.append(self._clear(step) if isinstance(step, str) else self._launch(step, *next(compiled), follows))
        allocated = [self._allocated(binding.declared[name]) for name in call.specs if name not in self._given]
        workspace_bytes = slots.of(binding.workspace_bytes, self._values)
        wanted = [workspace_bytes, *self._values.values(), *(slot for x in (*allocated, *steps) for slot in x.slots)]
        return Table(
            parameters=tuple(self._parameters),
            given=tuple(self._given),
            sizes=tuple(call.sizes),
            written=tuple(name for name in self._parameters if binding.declared[name].is_written),
            may_alias=tuple(binding.interface.may_alias),
            defaults=tuple(call.defaults.items()),
            constants=slots.constants,
            operations=slots.operations_for(wanted),
            guards=tuple(slots.guards),
            symbols=tuple(sorted(self._values.items())),
            workspace_bytes=workspace_bytes,
            allocated=tuple(allocated),
            steps=tuple(steps),
        )

    def _allocated(self, p: Parameter) -> Allocated:
        (shape, strides, _), spec = self._arrays[p.name], self._call.specs[p.name]
        storage = storage_fields(spec.shape, spec.strides, p.dtype.bytes)
        return Allocated(p.name, p.dtype, shape, strides, p.order, storage, p.name in self._call.zeroed)

    def _require(self, conditions: Iterable[Expr], names: Names) -> None:
        for condition in conditions:
            self._slots.require(self._slots.of(condition, names))

    def _symbols(self, sizes: Names) -> dict[str, Slot]:
        """`Binding.values`, with a symbol in place of each length and size of the call."""
        binding, interface = self._binding, self._binding.interface
        inputs = {f"%{slot}": slot for slot in range(len(self._slots.example))}
        known, own = {name: symbol(f"%{slot}") for name, slot in sizes.items()}, symbols_of(*binding.formulas.values())
        values = {name: x for name, x in known.items() if name not in own}
        values |= {name: formula for name, formula in binding.formulas.items() if not formula.leaves}
        axes = [
            (size, symbol(f"%{slot}"))
            for name in (name for name in self._given if name not in interface.broadcast)
            for size, slot in zip(binding.shapes[name], self._arrays[name].shape, strict=True)
        ]
        solve(axes, values, Expr.substitute)
        self._require((size.substitute(values).equals(length) for size, length in axes), inputs)
        formulas = implied(binding.formulas, values, known, Expr.substitute)
        self._require([values.setdefault(name, wanted).equals(wanted) for name, wanted in formulas.items()], inputs)
        names = {name: self._slots.of(value, inputs) for name, value in values.items()}
        others = {*self._parameters, *stride_symbols(interface.signature)}
        lengths = {slot for array in self._arrays.values() for slot in array.shape}
        checked = (
            symbol(name, lo=0) if names[name] in lengths else symbol(name) for name in names if name not in others
        )
        self._require((size_guard(size).condition for size in checked), names)
        self._require((guard.condition for guard in binding.guards), names)
        return names

    def _shape(self, name: str) -> tuple[Slot, ...]:
        return tuple(self._slots.of(size, self._values) for size in self._binding.shapes[name])

    def _dense(self, parameter: Parameter) -> _Array:
        shape, strides, span = self._shape(parameter.name), {}, self._slots.constant(1)
        for axis in reversed(parameter.order):
            strides[axis], span = span, self._slots.apply("mul", span, shape[axis])
        return _Array(shape, tuple(strides[axis] for axis in range(len(shape))), self._slots.constant(0))

    def _broadcast(self, array: _Array, shape: tuple[Slot, ...]) -> _Array:
        slots, padding = self._slots, len(shape) - len(array.shape)
        one, strides = slots.constant(1), [slots.constant(0)] * padding
        for length, stride, wanted in zip(array.shape, array.strides, shape[padding:], strict=True):
            slots.require(slots.apply("or", slots.apply("eq", length, one), slots.apply("eq", length, wanted)))
            strides.append(slots.apply("mul", stride, slots.apply("lt", one, length)))
        return _Array(shape, tuple(strides), array.misalignment)

    def _address(self, tensor: str) -> Source:
        if tensor in self._parameters:
            return Source("address", self._parameters.index(tensor), self._slots.constant(0))
        return Source("address", len(self._parameters), self._slots.of(self._binding.offsets[tensor], self._values))

    def _clear(self, tensor: str) -> Clear:
        return Clear(self._address(tensor), self._binding.declared[tensor].dtype, *self._arrays[tensor][:2])

    def _launch(self, launch: BoundLaunch, built: Executable, code: Code, follows: bool) -> KernelLaunch:
        slots, kernel, (tensor_maps, parameters, sizes) = self._slots, built.graph.kernel, built.arguments
        names = self._with_strides(kernel, launch, self._stage_symbols(launch))

        def of(expressions: Iterable[Any]) -> tuple[Slot, ...]:
            return tuple(slots.of(expression, names) for expression in expressions)

        def mapped(m: TensorMap) -> Map:
            box = Box(kernel.parameter(m.parameter).dtype, tuple(m.box), tuple(m.steps), m.swizzle)
            pitches = tuple(slots.apply("mul", stride, slots.constant(box.dtype.bytes)) for stride in of(m.strides[1:]))
            return Map(self._address(launch.tensors[m.parameter]), box, of(m.sizes), pitches)

        maps = list(map(mapped, tensor_maps))
        arguments = [self._argument(p, launch.arguments[p.name]) for p in parameters]
        arguments += [Source("size", None, slot) for slot in of(sizes)]
        grid, is_early = of([*built.grid, 1, 1, 1][:3]), follows and built.target.starts_launches_early
        return KernelLaunch(kernel.name, code, grid, kernel.threads or 1, is_early, tuple(maps), tuple(arguments))

    def _argument(self, parameter: Parameter, given: Any) -> Source:
        if parameter.is_tensor:
            return self._address(given)
        kind, slots = "float" if parameter.dtype.kind == "float" else "int", self._slots
        if isinstance(given, str):
            return Source(kind, self._parameters.index(given), slots.constant(0))
        slot = slots.constant(given) if isinstance(given, float) else slots.of(given, self._values)
        checked_scalar(parameter, slots.example[slot])
        if kind == "int":
            self._require([(symbol("%") >= -INT32_MAX - 1) & (symbol("%") <= INT32_MAX)], {"%": slot})
        return Source(kind, None, slot)

    def _stage_symbols(self, launch: BoundLaunch) -> dict[str, Slot]:
        """`BoundLaunch.numbers`, as slots."""
        names = {MULTIPROCESSORS: self._slots.constant(self._gpu.multiprocessors)}
        names |= {n: x for n, x in self._values.items() if n not in launch.values and n not in self._binding.declared}
        for name, size in sorted(launch.values.items()):
            if all(leaf.data in self._values for leaf in size.leaves):
                names[name] = self._slots.of(size, self._values)
        return names

    def _with_strides(self, kernel: Kernel, launch: BoundLaunch, names: dict[str, Slot]) -> dict[str, Slot]:
        """What the kernel assumes of its arrays becomes guards, unless the storage of every call already says it."""
        slots, free = self._slots, stride_symbols(kernel)
        for name, tensor in launch.tensors.items():
            parameter, array = kernel.parameter(name), self._arrays[tensor]
            assumed, storage = assumed_of(parameter), parameter.storage
            is_known = storage == self._call.specs[tensor].storage and tensor not in self._binding.interface.broadcast
            if not is_known:
                self._require((x.condition for x in (*assumed.shape, *assumed.storage)), measures(parameter, *array))
            strides = self._usable_strides(array, storage.nonempty)
            names = named_strides(parameter, free, strides) | measures(parameter, array.shape, strides) | names
            for axis, (guard, wanted) in enumerate(zip(assumed.strides, parameter.strides, strict=True)):
                if slots.of(wanted, names) == strides[axis] or (axis == storage.contiguous_axis and wanted == 1):
                    continue
                if not slots.require(slots.of(guard.condition, names)):
                    found = slots.example[strides[axis]]
                    raise ArgumentError(f"{kernel.name} requires that {guard}, but it is {found}")
        return names

    def _usable_strides(self, array: _Array, is_nonempty: bool) -> list[Slot]:
        slots, has_elements = self._slots, self._slots.constant(1)
        for length in () if is_nonempty else array.shape:
            has_elements = slots.apply("min", has_elements, length)
        lengths = [slots.apply("mul", length, has_elements) for length in array.shape]
        return [slots.apply("stride", *axis) for axis in zip(array.strides, lengths, strict=True)]
