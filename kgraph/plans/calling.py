"""From the arguments of a plan's call to one of its tables, or to the simulator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from kgraph.analysis.binding import checked_scalar, match_arguments
from kgraph.plans.binding import Binding
from kgraph.plans.execution import Execution, Simulation
from kgraph.plans.tabulating import table_of
from kgraph.runtime.arrays import CPU, ArraySpec, common_device
from kgraph.runtime.calls import Call, Caller, first_call, kind_of
from kgraph.runtime.device import Place
from kgraph.runtime.repeats import REMEMBERED_CALLS, SETTING_FIELDS, TENSOR_FIELDS, Repeat, Route, described
from kgraph.runtime.tables import picker
from kgraph.settings import integer
from kgraph.storage import storage_fields

if TYPE_CHECKING:
    from kgraph.plans.plan import Plan

_MOST_TABLES = 16  # for one kind of call
_GIVEN = object()  # stands for an argument


@lru_cache(256)
def bound(plan: Plan, edits: object) -> Binding:
    return Binding(plan._interface, plan.graph)


def prepare(plan: Plan, edits: object, specs: Mapping[str, ArraySpec], sizes: Mapping[str, Any]) -> Call | Simulation:
    if (place := common_device(specs)) == CPU:
        return Simulation(Execution(bound(plan, edits), specs, sizes), plan._max_seconds)
    return _on_gpu(plan, edits, place, specs, sizes)


@lru_cache(256)  # among all plans, so that lengths that keep growing do not take ever more memory
def prepared(
    plan: Plan, edits: object, specs: tuple[tuple[str, ArraySpec], ...], sizes: tuple[Any, ...]
) -> Call | Simulation:
    return prepare(plan, edits, dict(specs), {str(name): size for name, size in sizes})


def _on_gpu(plan: Plan, edits: object, place: Place, specs: Mapping[str, ArraySpec], sizes: Mapping[str, Any]) -> Call:
    callers = _callers(plan, edits, place, kind_of(specs), *sizes)
    if not (call := first_call(callers, specs, sizes)):
        callers.insert(0, Caller(table_of(Execution(bound(plan, edits), specs, sizes)), place))
        del callers[_MOST_TABLES:]
        call = first_call(callers, specs, sizes)
    assert call, "a table serves the call from which it was made"
    return call


@lru_cache(256)
def _callers(*kind: object) -> list[Caller]:
    """The tables that have been made for calls of this kind."""
    return []


class Spelling:
    """One way to call a plan: with so many arguments in order, then these by name, and then these sizes.

    `names` has a name for each of their values, and then for each of those that are `implied`.
    """

    def __init__(self, plan: Plan, edits: object, count: int, keywords: Sequence[str], sizes: Sequence[Any]) -> None:
        signature, by_name = plan._interface.signature, dict.fromkeys(keywords, _GIVEN)
        given = match_arguments(signature, [_GIVEN] * count, by_name, plan._defaults)
        in_order = [p.name for p in signature.parameters if given.get(p.name) is _GIVEN and p.name not in by_name]
        implied = {name: value for name, value in given.items() if value is not _GIVEN}
        self._plan, self._edits, self.implied = plan, edits, tuple(implied.values())
        self.names = names = *in_order, *keywords, *(f"the size {symbol}" for symbol in sizes), *implied
        tensors = [p.name for p in signature.parameters if p.is_tensor and p.name in given]
        self.tensors = tuple(name for name in names if name in tensors)
        self._fields = [TENSOR_FIELDS if name in tensors else SETTING_FIELDS for name in names]
        self._tensor_entries = picker([*map(names.index, tensors)])  # in a table's order
        self._sizes = [(str(symbol), number) for number, symbol in enumerate(sizes, count + len(keywords))]
        self._scalars = [(p, names.index(p.name)) for p in signature.parameters if not p.is_tensor]
        self._routes = defaultdict[Hashable, list[Route]](list)
        self.repeat_for = lru_cache(REMEMBERED_CALLS)(self._repeat_for)

    def _repeat_for(self, *key: tuple[Any, ...]) -> Repeat | None:
        """Every call at a new size comes here, so the tables are filled straight from its key."""
        if [*map(len, key)] != self._fields:
            return None
        kind: list[Any] = []
        inputs: list[Any] = []
        sizes: dict[str, Any] = {}
        scalars = []
        for _, shape, strides, dtype, ordinal, misalignment in self._tensor_entries(key):
            kind += dtype, ordinal, len(shape), storage_fields(shape, strides, dtype.itemsize, misalignment)
            inputs += *shape, *strides, misalignment
        for symbol, number in self._sizes:
            sizes[symbol] = integer(self.names[number], key[number][1])
        for parameter, number in self._scalars:
            scalars.append(scalar := checked_scalar(parameter, key[number][1]))
            if parameter.name in self._plan._sizing_scalars:
                sizes[parameter.name] = scalar
        inputs += sizes.values()
        for route in (routes := self._routes[tuple(kind)]):
            if slots := route.caller.filled(inputs):
                return Repeat(route, slots, scalars)
        specs, _ = described(self.names, key)
        call = _on_gpu(self._plan, self._edits, common_device(specs), specs, sizes)
        routes.insert(0, route := Route(call.caller, self.tensors, (), tuple(p.name for p, _ in self._scalars)))
        del routes[_MOST_TABLES:]
        return Repeat(route, call.slots, scalars)


spelling = lru_cache(256)(Spelling)
