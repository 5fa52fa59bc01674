"""`kg.matmul` as an operator, with its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kgraph.api.matmul import multiply, repeat_of
from kgraph.api.pytorch import batching
from kgraph.api.pytorch.operator import (
    Arguments,
    Operator,
    autocast,
    delivered,
    refuse_gradient,
    repeating,
    require_tensors,
    with_own_out,
)
from kgraph.api.shapes import broadcast_shape
from kgraph.dtypes import as_dtype, usual_out_dtype
from kgraph.errors import ArgumentError
from kgraph.runtime.arrays import ArraySpec
from kgraph.runtime.pytorch import is_tracked

_SLOPES = {
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def call(arguments: Arguments) -> Any:
    require_tensors(arguments, "a", "b")
    if is_tracked(*arguments.values()):
        _check_differentiable(arguments)
    return delivered(_MATMUL(autocast(arguments, "a", "b", "c", "bias", "residual"))[0], arguments["out"])


def tracked(specs: dict[str, ArraySpec], t: Arguments) -> Any:
    has_gradient = specs.keys().isdisjoint(("scale_a", "out")) and all(spec.dtype.bytes > 1 for spec in specs.values())
    return _MATMUL.tracked(repeat_of, specs, t) if has_gradient else None


def _check_differentiable(t: Arguments) -> None:
    narrow = t["a"].itemsize == 1 or isinstance(t.get("scale_a"), torch.Tensor)
    refuse_gradient("matmul", {"out= is given": t.get("out") is not None, "the inputs have 8 bits, or scales": narrow})


def _describe(t: Arguments) -> list[Any]:
    a, b = t["a"], t["b"]
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    if batch is None or a.shape[-1] != b.shape[-2:][0] or a.dtype != b.dtype:
        raise ArgumentError(f"cannot multiply a, {a.dtype}{list(a.shape)}, by b, {b.dtype}{list(b.shape)}")
    if "out" in t:
        return [torch.empty_like(t["out"])]
    dtype = usual_out_dtype(as_dtype(a.dtype), "scale_a" in t or "scale_b" in t)
    return [a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=getattr(torch, dtype.numpy.name))]


def _gradients(t: Arguments, results: Sequence[Any], grads: Sequence[Any], wanted: set[str]) -> dict[str, Any]:
    """What went into the activation is computed again, and not kept."""
    _check_differentiable(t)  # torch.vmap hides from the call that a gradient is wanted
    dz = dy = grads[0] if 0 not in grads[0].stride() else grads[0].contiguous()  # a sum's is a broadcast scalar
    settings: Arguments = {name: t[name] for name in ("alpha", "scale_a", "scale_b", "target") if name in t}

    def gradient(of: Any, left: Any, right: Any) -> Any:
        """In its tensor's layout, as for a transposed weight. Autograd would otherwise copy it to that."""
        if of.stride(-1) != 1 and of.stride(-2) == 1:
            return _summed(_MATMUL({"a": right.mT, "b": left.mT, **settings})[0].mT, of)
        return _summed(_MATMUL({"a": left, "b": right, **settings})[0], of)

    if "activation" in t:
        (z,) = _MATMUL({**{name: t.get(name) for name in ("a", "b", "beta", "c", "bias")}, **settings})
        dz = _SLOPES[t["activation"].lower()](dy, z)
    a, b, wide, found = t["a"], t["b"], dz, {}
    if b.ndim == 1:
        b, wide = b[:, None], wide[..., None]
    if a.ndim == 1:
        a, wide = a[None], wide.unsqueeze(-2)
    if "a" in wanted:
        found["a"] = gradient(a, wide, b.mT)
    if "b" in wanted:
        flat = [x.flatten(end_dim=-2) for x in (a, wide)] if b.ndim == 2 < a.ndim else (a, wide)  # one b serves all
        found["b"] = gradient(b, flat[0].mT, flat[1])
    if "c" in wanted:
        found["c"] = _summed(t["beta"] * dz, t["c"])
    if "bias" in wanted:
        found["bias"] = _summed(wide, t["bias"])
    if "residual" in wanted:
        found["residual"] = _summed(dy, t["residual"])
    return {name: x if x.ndim == t[name].ndim else x.reshape(t[name].shape) for name, x in found.items()}


def _summed(gradient: Any, like: Any) -> Any:
    return gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape)


_MATMUL = Operator(
    "matmul",
    lambda t: [multiply(**with_own_out(t))],
    _describe,
    _gradients,
    batched=batching.matmul,
    repeated=repeating(repeat_of),
)
