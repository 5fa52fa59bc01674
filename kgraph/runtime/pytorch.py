"""PyTorch's rules for a launch that it cannot see. TorchDynamo traces some of this, so it is kept plain."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kgraph.errors import ArgumentError

_SETTINGS = frozenset((type(None), bool, int, float, str))  # far quicker to rule out than by isinstance
_USE_AN_OPERATOR = "kg.matmul, the convolutions and kg.attention are operators, and kg.torch_op makes one of a kernel"


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def runtime() -> str:
    return "hip" if sys.modules["torch"].version.hip else "cuda"  # ROCm's PyTorch calls its GPUs "cuda" too


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_traced() -> bool:
    """Whether anything but autograd is watching PyTorch's operators."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def is_tracked(*arrays: Any) -> bool:
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return sys.modules["torch"].is_grad_enabled()
    return False


def is_wrapper(kind: Any) -> bool:
    """Whether a class of tensors answers for operators by itself. Its elements are then not at its address."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _has_tangent(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if not is_compiling() and torch._C._functorch.is_batchedtensor(tensor):
        return False  # it cannot be asked until vmap's rule has unwrapped it
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def needs_operator(*arguments: Any) -> bool:
    """Whether a call is PyTorch's business: it is traced, cast or differentiated, or a tensor is not just memory."""
    torch, first = sys.modules.get("torch"), None
    if torch is None:
        return False
    for x in arguments:
        if x is None or (kind := type(x)) in _SETTINGS or not isinstance(x, torch.Tensor):
            continue
        if first is None:
            if is_traced() or torch._C._is_any_autocast_enabled():
                return True
            first, has_tangents = kind, torch.autograd.forward_ad._current_level >= 0
        if kind is not torch.Tensor and kind is not torch.nn.Parameter and _has_a_say(kind, first):
            return True
        if (x.requires_grad and torch.is_grad_enabled()) or x.is_neg() or x.is_meta:
            return True
        if has_tangents and _has_tangent(x):
            return True
    return False


def _has_a_say(kind: Any, first: Any) -> bool:
    """Whether a subclass would miss a call that used its memory. Results have the first tensor's class anyway."""
    usual = sys.modules["torch"].Tensor.__torch_function__.__func__
    return kind is not first or is_wrapper(kind) or getattr(kind.__torch_function__, "__func__", None) is not usual


def no_tangents(name: str) -> ArgumentError:
    return ArgumentError(f"{name} has a tangent, but kgraph has no forward-mode derivatives; use backward()")


def refuse_tangents(arguments: Mapping[str, Any]) -> None:
    torch = sys.modules["torch"]
    for name, x in arguments.items() if torch.autograd.forward_ad._current_level >= 0 else ():
        if isinstance(x, torch.Tensor) and _has_tangent(x):
            raise no_tangents(name)


def check_writable(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if is_tracked(tensor):
        raise ArgumentError(f"{name} requires a gradient, so it cannot be written in place; use torch.no_grad()")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError(f"{name} is an inference tensor, which only torch.inference_mode() may write; clone it")


def mark_written(*tensors: Any) -> None:
    """So that autograd notices if it had saved one."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def claim_for_writing(tensors: Sequence[Any]) -> bool:
    """`check_writable` and `mark_written`, for tensors that want no gradient. Says whether they are writable."""
    torch = sys.modules["torch"]
    for x in tensors:
        if x.is_inference() and not torch.is_inference_mode_enabled():
            return False
    torch._C._increment_version(tensors)
    return True


def behind_autograd(run: Callable[[dict[str, Any]], None], given: dict[str, Any], written: Collection[str]) -> None:
    """Call `run`, which uses its arguments' memory directly, unless that would lose a derivative or spoil a trace.

    What `run` adds to its arguments is added to `given`.
    """
    torch = sys.modules.get("torch")
    tensors = {
        name: x for name, x in given.items() if type(x) not in _SETTINGS and torch and isinstance(x, torch.Tensor)
    }
    changed = {name: tensors[name] for name in written if name in tensors}
    for name, x in changed.items():
        check_writable(name, x)
    if needs_operator(*tensors.values()):
        _refuse_watchers(tensors)
        resolved = {name: x.resolve_neg() for name, x in tensors.items() if x.is_neg()}
        run(plain := given | resolved)
        given |= plain | tensors
        for name in resolved.keys() & changed:
            changed[name].copy_(resolved[name])
    else:
        run(given)
    if changed:
        mark_written(*changed.values())


def _refuse_watchers(tensors: Mapping[str, Any]) -> None:
    internals = sys.modules["torch"]._C
    refuse_tangents(tensors)
    for name in (name for name, x in tensors.items() if is_tracked(x)):
        raise ArgumentError(
            f"{name} requires a gradient, which this call would lose; detach it, or use torch.no_grad(). "
            + _USE_AN_OPERATOR
        )
    is_recorded = any(map(internals._get_dispatch_mode, internals._TorchDispatchModeKey.__members__.values()))
    if is_recorded or internals._is_tracing() or internals._are_functorch_transforms_active():
        raise ArgumentError(f"PyTorch is tracing or transforming this call, and cannot see it. {_USE_AN_OPERATOR}")
