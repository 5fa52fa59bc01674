"""The shortest way to a GPU, for a call on plain PyTorch tensors that nothing but the caller is watching.

All but the tensors' addresses is one key. So a repeat checks nothing again: it allocates its results, and launches.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from kgraph.dtypes import DType
from kgraph.runtime.arrays import LOWEST_USUAL_ADDRESS, ArraySpec, dtype_of, place_of, quick_spec
from kgraph.runtime.calls import WORKSPACE, Call, Caller, picker
from kgraph.runtime.pytorch import is_traced, runtime
from kgraph.storage import WIDEST_ACCESS

REMEMBERED_CALLS = 256
_SETTINGS = frozenset((type(None), bool, int, float, str))


class Repeat:
    """A call, with the names of the tensors that it is given, in order, and with its scalars.

    Its results are the `outputs`, for which it was prepared, and then those that it would allocate by itself.
    """

    def __init__(
        self,
        call: Call,
        given: Iterable[str],
        outputs: Mapping[str, ArraySpec],
        scalars: Mapping[str, Any],
        zeroed: Collection[str] = (),
    ) -> None:
        caller = call.caller
        self._call, self._scalars, self._ordinal = call, list(scalars.values()), caller.place.ordinal
        self._in_order = _orderer(caller, (*given, *outputs), tuple(scalars), bool(call.workspace_bytes))
        self._outputs = []
        for name, spec in outputs.items():
            self._outputs.append((tuple(spec.shape), spec.strides, _torch_dtype(spec.dtype), name in zeroed))
        for output in caller.outputs:
            spec = call.specs[output.name]
            self._outputs.append((spec.shape, spec.strides, _torch_dtype(spec.dtype), output.starts_at_zero))
        self._workspace = call.workspace_bytes and ((call.workspace_bytes,), (1,), _torch_dtype(DType.U8))
        self._internals = _internals()

    def __call__(self, tensors: list[Any], addresses: list[Any]) -> list[Any]:
        (current_gpu, current_stream, empty), call, results = self._internals, self._call, []
        if empty is None or current_gpu() != self._ordinal:
            empty = partial(_empty_like, tensors[0])
        for shape, strides, dtype, is_zeroed in self._outputs:
            results.append(result := empty(shape, strides, dtype))
            addresses.append(result.data_ptr())
            if is_zeroed:
                result.zero_()
        if self._workspace:
            workspace = empty(*self._workspace)  # held until the launches are queued
            addresses.append(workspace.data_ptr())
        raw, stream = self._in_order(addresses + self._scalars), current_stream(self._ordinal)
        for launch, packed in call.packed.get(raw) or call.pack(raw, False):
            launch(packed, stream)
        return results


@cache
def _internals() -> tuple[Any, Any, Any]:
    """What PyTorch's own compiled code calls: the current GPU, its stream, and an allocation with no dispatch."""
    internals = sys.modules["torch"]._C
    empty = getattr(internals._dynamo.guards, "_empty_strided_cuda", None)
    return internals._cuda_getDevice, internals._cuda_getCurrentRawStream, empty


def _empty_like(like: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return like.new_empty_strided(shape, strides, dtype=dtype)


@cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy_name)


@lru_cache(1024)
def _orderer(
    caller: Caller, tensors: tuple[str, ...], scalars: tuple[str, ...], has_workspace: bool
) -> Callable[..., tuple[Any, ...]]:
    workspace = [WORKSPACE] if has_workspace else []
    names = [*tensors, *(output.name for output in caller.outputs), *workspace, *scalars]
    return picker(list(map(names.index, (*caller.table.parameters, *workspace))))


Prepare = Callable[..., Callable[[list[Any], list[Any]], Sequence[Any]] | None]
"""Takes any leading arguments, the tensors' specs, and the settings that are not None.

Gives None for a call that must go the long way.
"""


def repeated(
    prepare: Prepare,
    names: tuple[str, ...],
    values: Iterable[Any],
    tracked: Prepare | None = None,
    is_cast: bool = False,
    leading: tuple[Hashable, ...] = (),
) -> Any:
    """The call's results, or None if it must go the long way.

    `tracked` prepares a call whose gradient is wanted. One that `is_cast` has been through autocast.
    Whatever else the preparation depends on is in `leading`, and is passed to it first.
    """
    torch = sys.modules.get("torch")
    if torch is None or is_traced() or torch.autograd.forward_ad._current_level >= 0:
        return None
    if not is_cast and torch._C._is_any_autocast_enabled():
        return None
    key: list[Any] = []
    tensors, addresses, tensor = [], [], torch.Tensor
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
                if tracked is None:
                    return None
                prepare = tracked
            key.append((number, x.shape, x.stride(), x.dtype, x.get_device(), address % WIDEST_ACCESS))
            tensors.append(x)
            addresses.append(address)
    except RuntimeError:  # a tensor has no strides, or no memory
        return None
    repeat = _remembering(prepare)(leading, names, *key) if tensors else None
    return repeat and repeat(tensors, addresses)


@lru_cache(256)
def _remembering(prepare: Prepare) -> Callable[..., Any]:
    """Each function keeps its own calls, so that a sequence that grows does not push out a model's layers."""
    return lru_cache(REMEMBERED_CALLS)(partial(_prepared, prepare))


def _prepared(prepare: Prepare, leading: tuple[Hashable, ...], names: tuple[str, ...], *key: Any) -> Any:
    specs, settings, gpus = {}, {}, runtime()
    for entry in key:
        if len(entry) == 3:
            settings[names[entry[0]]] = entry[1]
        else:
            number, shape, strides, dtype, ordinal, misalignment = entry
            spec = place_of(gpus, ordinal), dtype_of(dtype), tuple(shape), strides, misalignment, False
            specs[names[number]] = quick_spec(spec)
    return prepare(*leading, specs, settings)
