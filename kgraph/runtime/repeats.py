"""The shortest way to a GPU, for a call on plain PyTorch tensors that nothing but the caller is watching.

All but the tensors' addresses is one key. So a repeat checks nothing again: it allocates its results, and launches.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from threading import get_ident
from typing import Any

from kgraph.dtypes import DType
from kgraph.runtime.arrays import LOWEST_USUAL_ADDRESS, ArraySpec, dtype_of, place_of, quick_spec
from kgraph.runtime.calls import WORKSPACE, Call, Caller, Packs
from kgraph.runtime.overlaps import tensors_overlap
from kgraph.runtime.pytorch import claim_for_writing, is_traced, runtime
from kgraph.runtime.tables import Clear, picker
from kgraph.storage import WIDEST_ACCESS

REMEMBERED_CALLS = 256
_SETTINGS = frozenset((type(None), bool, int, float, str))

Key = Sequence[tuple[Any, ...]]
"""An entry for each argument that is not None. Each starts with the argument's number.

A setting's goes on with its value and type; a tensor's, with its shape, strides, dtype, GPU and misalignment.
"""
SETTING_FIELDS, TENSOR_FIELDS = 3, 6
Prepare = Callable[[dict[str, ArraySpec], dict[str, Any]], Callable[[list[Any], list[Any]], Any] | None]
"""Takes the tensors' specs, and the settings that are not None. Gives None for a call that must go the long way."""


def recognised(values: Iterable[Any]) -> tuple[Key, list[Any], list[int], bool] | None:
    """The key, the tensors, their addresses, and whether a gradient is wanted; or None, for the long way."""
    torch = sys.modules.get("torch")
    if torch is None or is_traced() or torch.autograd.forward_ad._current_level >= 0:
        return None
    key: list[Any] = []
    tensors, addresses, tensor, is_tracked = [], [], torch.Tensor, False
    try:
        for number, x in enumerate(values):
            if x is None:
                continue
            if (kind := type(x)) in _SETTINGS or (kind is tuple and _SETTINGS.issuperset(map(type, x))):
                if kind is float and not x and math.copysign(1, x) < 0:  # as a key, it would be 0.0
                    return None
                key.append((number, x, kind))
                continue
            if (kind is not tensor and kind is not torch.nn.Parameter) or not x.is_cuda or x.is_neg():
                return None
            if (address := x.data_ptr()) < LOWEST_USUAL_ADDRESS:
                return None
            if x.requires_grad and torch.is_grad_enabled():
                is_tracked = True
            key.append((number, x.shape, x.stride(), x.dtype, x.get_device(), address % WIDEST_ACCESS))
            tensors.append(x)
            addresses.append(address)
    except RuntimeError:  # a tensor has no strides, or no memory
        return None
    return (key, tensors, addresses, is_tracked) if tensors else None


def described(names: Sequence[str], key: Key) -> tuple[dict[str, ArraySpec], dict[str, Any]]:
    """The tensors' specs, and the settings."""
    specs, settings, gpus = {}, {}, runtime()
    for entry in key:
        if len(entry) == SETTING_FIELDS:
            settings[names[entry[0]]] = entry[1]
        else:
            number, shape, strides, dtype, ordinal, misalignment = entry
            spec = place_of(gpus, ordinal), dtype_of(dtype), tuple(shape), strides, misalignment, False
            specs[names[number]] = quick_spec(spec)
    return specs, settings


def repeated(
    prepare: Prepare,
    names: tuple[str, ...],
    values: Iterable[Any],
    tracked: Prepare | None = None,
    is_cast: bool = False,
) -> Any:
    """The call's results, or None if it must go the long way.

    `tracked` prepares a call whose gradient is wanted. One that `is_cast` has been through autocast.
    """
    torch = sys.modules.get("torch")
    if torch is None or (not is_cast and torch._C._is_any_autocast_enabled()) or not (seen := recognised(values)):
        return None
    key, tensors, addresses, is_tracked = seen
    repeat = (chosen := tracked if is_tracked else prepare) and _remembering(chosen)(names, *key)
    return repeat and repeat(tensors, addresses)


@lru_cache(256)
def _remembering(prepare: Prepare) -> Callable[..., Any]:
    """Each function keeps its own calls, so that a sequence that grows does not push out a model's layers."""
    return lru_cache(REMEMBERED_CALLS)(lambda names, *key: prepare(*described(names, key)))


class Route:
    """What the repeats of a table share at every size, if they are `given` these tensors and scalars, in this order.

    The `outputs` are the other tensors that the table takes.
    """

    def __init__(
        self, caller: Caller, given: tuple[str, ...], outputs: tuple[str, ...], scalars: tuple[str, ...]
    ) -> None:
        table, internals = caller.table, sys.modules["torch"]._C
        number_of = [*given, *outputs, *(x.name for x in caller.outputs), WORKSPACE, *scalars].index
        self.caller, self.workspace_bytes = caller, table.workspace_bytes
        self.pick_raw = picker([*map(number_of, (*table.parameters, WORKSPACE))])
        self.pick_written = picker([*map(number_of, table.written)])
        self.updated = [number for number, name in enumerate(given) if name in table.written]
        self.pick_updated = picker(self.updated)
        self._clears = any(isinstance(step, Clear) for step in table.steps)
        self._may_alias = {number for number, name in enumerate(given) if name in table.may_alias}
        self.own_outputs: list[Any] = [
            (picker(x.shape), picker(x.strides), _torch_dtype(x.dtype), x.starts_at_zero) for x in caller.outputs
        ]
        # What PyTorch's own compiled code calls: the current GPU, its stream, and an allocation with no dispatch.
        empty = getattr(internals._dynamo.guards, "_empty_strided_cuda", None)
        self.gpu = caller.place.ordinal, internals._cuda_getDevice, internals._cuda_getCurrentRawStream, empty

    def may_update(self, slots: list[Any], tensors: list[Any], addresses: list[int]) -> bool:
        """Only the long way clears a tensor that has gaps, and says what is wrong with an overlap."""
        if self._clears and self.caller.cleared_with_gaps(slots):
            return False
        return not tensors_overlap(tensors, addresses, self.updated, self._may_alias)


_route = lru_cache(1024)(Route)


class Repeat:
    """A route at one size, with the values of its scalars. One is made for each new size, so it holds little.

    It gives the tensors that it has written; or None, having written none, if the call must go the long way.
    """

    __slots__ = ("_outputs", "_packs", "_route", "_scalars", "_slots")

    def __init__(self, route: Route, slots: list[Any], scalars: list[Any], outputs: Iterable[Any] = ()) -> None:
        self._route, self._slots, self._scalars, self._outputs = route, slots, scalars, [*outputs]
        for shape, strides, dtype, is_zeroed in route.own_outputs:
            self._outputs.append((shape(slots), strides(slots), dtype, is_zeroed))
        self._packs: dict[int, Packs] | None = None

    @classmethod
    def of(
        cls,
        call: Call,
        given: Iterable[str],
        outputs: Mapping[str, ArraySpec],
        scalars: Mapping[str, Any],
        zeroed: Collection[str] = (),
    ) -> Repeat:
        """`outputs` are those for which the call was prepared, and which the repeat is to allocate."""
        route = _route(call.caller, tuple(given), tuple(outputs), tuple(scalars))
        forms = [(tuple(x.shape), x.strides, _torch_dtype(x.dtype), name in zeroed) for name, x in outputs.items()]
        return cls(route, call.slots, list(scalars.values()), forms)

    def __call__(self, tensors: list[Any], addresses: list[int]) -> Sequence[Any] | None:
        route = self._route
        results: Any = []
        ordinal, current_gpu, current_stream, empty = route.gpu
        if empty is None or current_gpu() != ordinal:
            empty = partial(_empty_like, tensors[0])
        for shape, strides, dtype, is_zeroed in self._outputs:
            results.append(result := empty(shape, strides, dtype))
            addresses.append(result.data_ptr())
            if is_zeroed:
                result.zero_()
        if size := self._slots[route.workspace_bytes]:
            workspace = empty((size,), (1,), _torch_dtype(DType.U8))  # held until the launches are queued
        addresses.append(workspace.data_ptr() if size else 0)
        if self._packs is None:  # many sizes come only once, so a first call keeps nothing
            packs: Packs = {}
            self._packs = {}
        else:
            packs = self._packs.setdefault(get_ident(), {})
        if not (steps := packs.get(key := tuple(addresses))):
            if route.updated and not route.may_update(self._slots, tensors, addresses):
                return None
            steps = route.caller.pack(self._slots, route.pick_raw(addresses + self._scalars), packs, key)
        if route.updated:
            if not claim_for_writing(route.pick_updated(tensors)):
                return None
            results = route.pick_written(tensors + results)
        for launch, packed, extent in steps:
            launch(packed, extent, current_stream(ordinal))
        return results


def _empty_like(like: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return like.new_empty_strided(shape, strides, dtype=dtype)


@cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy_name)
