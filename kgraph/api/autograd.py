"""The one-call functions under PyTorch's autograd. This module is imported only for tensors that need it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kgraph.api import conv
from kgraph.api.matmul import matmul
from kgraph.errors import ArgumentError
from kgraph.kernels.activations import Activation

if TYPE_CHECKING:
    from kgraph.api.attention_call import AttentionCall

wants_gradients = torch.is_grad_enabled


_ACTIVATIONS = {Activation.RELU: torch.relu, Activation.SILU: torch.nn.functional.silu}
_ACTIVATIONS[Activation.GELU] = torch.nn.functional.gelu
_ACTIVATIONS[Activation.GELU_TANH] = partial(torch.nn.functional.gelu, approximate="tanh")


def _refuse(operation: str, obstacles: Mapping[str, Any]) -> None:
    for obstacle in (text for text, present in obstacles.items() if present):
        raise ArgumentError(f"{operation} has no gradient where {obstacle}; detach the inputs, or use torch.no_grad()")


def differentiable_matmul(
    tensors: dict[str, Any],
    alpha: float,
    beta: float,
    activation: str | None,
    target: str | None,
    forced: dict[str, Any],
) -> Any:
    narrow = tensors["a"].itemsize == 1 or "scale_a" in tensors
    _refuse("matmul", {"out= is given": "out" in tensors, "the inputs have 8 bits, or scales": narrow})
    settings = {"alpha": alpha, "beta": beta, "target": target}
    return _Matmul.apply(settings, activation, forced, tuple(tensors), *tensors.values())


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        settings: dict[str, Any],
        activation: str | None,
        forced: dict[str, Any],
        names: tuple[str, ...],
        *tensors: Any,
    ) -> Any:
        context.settings, context.activation, context.names = settings, activation, names
        context.save_for_backward(*tensors)
        return matmul(**dict(zip(names, tensors, strict=True)), **settings, **forced, activation=activation)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: Any) -> Any:
        """What went into the activation is computed again, and not kept."""
        t, settings = dict(zip(context.names, context.saved_tensors, strict=True)), context.settings
        dz = dy = dy if 0 not in dy.stride() else dy.contiguous()  # the gradient of a sum is a broadcast scalar
        if context.activation:
            z = matmul(**{name: x for name, x in t.items() if name != "residual"}, **settings)
            (dz,) = torch.func.vjp(_ACTIVATIONS[Activation(context.activation)], z)[1](dy)
        a, b = torch.atleast_2d(t["a"]), t["b"] if t["b"].ndim > 1 else t["b"][:, None]
        wide = dz.reshape(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        product = partial(matmul, alpha=settings["alpha"], target=settings["target"])
        flat = [x.flatten(end_dim=-2) if b.ndim == 2 else x for x in (a, wide)]  # one b serves the whole batch
        gradients = {
            "a": lambda: product(wide, b.mT).sum_to_size(a.shape),
            "b": lambda: product(flat[0].mT, flat[1]).sum_to_size(b.shape),
            "c": lambda: (settings["beta"] * dz).sum_to_size(t["c"].shape),
            "bias": lambda: wide.sum_to_size(t["bias"].shape),
            "residual": lambda: dy.sum_to_size(t["residual"].shape),
        }
        wanted = zip(context.names, context.needs_input_grad[4:], strict=True)
        return *[None] * 4, *(gradients[name]().reshape(t[name].shape) if needed else None for name, needed in wanted)


def differentiable_conv(problem: Any, x: Any, w: Any, bias: Any, out: Any, target: str | None, forced: Any) -> Any:
    _refuse("convolution", {"out= is given": out is not None})
    return _Conv.apply(x, w, bias, problem, target, forced)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, w: Any, bias: Any, problem: Any, target: str | None, forced: Any) -> Any:
        context.problem, context.target = problem, target
        context.save_for_backward(x, w)
        return conv.convolve(problem, (x, w) if bias is None else (x, w, bias), None, target, forced)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: Any) -> Any:
        (x, w), (for_x, for_w, for_bias) = context.saved_tensors, context.needs_input_grad[:3]
        dx = conv.backward(context.problem, "backward_data", (dy, w), context.target) if for_x else None
        dw = conv.backward(context.problem, "backward_weights", (x, dy), context.target) if for_w else None
        return dx, dw, dy.sum((0, *range(2, dy.ndim))) if for_bias else None, None, None, None


def differentiable_attention(call: AttentionCall, tensors: dict[str, Any], out: Any) -> Any:
    obstacles = {
        "out= is given": out is not None,
        "the keys are paged": call.problem.use_paged_kv,
        "the inputs have 8 bits": "8" in call.problem.data_type,
        "alibi_slopes requires one": getattr(tensors.get("alibi_slopes"), "requires_grad", False),
    }
    _refuse("attention", obstacles)
    o, lse = _Attention.apply(call, tuple(tensors), *tensors.values())
    return (o, lse) if call.problem.has_lse else o


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: AttentionCall, names: tuple[str, ...], *tensors: Any) -> Any:
        o, lse = call.changed(has_lse=True)(**dict(zip(names, tensors, strict=True)))
        context.call, context.names = call, names
        context.save_for_backward(o, lse, *tensors)
        context.mark_non_differentiable(lse)
        context.set_materialize_grads(False)
        return o, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, do: Any, _: Any) -> Any:
        o, lse, *saved = context.saved_tensors
        tensors = dict(zip(context.names, saved, strict=True))
        wanted = dict(zip(context.names, context.needs_input_grad[2:], strict=True))
        repeatable = context.call.problem.is_deterministic or torch.are_deterministic_algorithms_enabled()
        call = context.call.changed(
            api_family="bwd", num_splits=1, has_dbias=wanted.get("bias", False), is_deterministic=repeatable
        )
        do = do if do.stride(-1) == 1 else do.contiguous()  # the gradient of a sum is a broadcast scalar
        names = ["q", "k", "v", *["bias"] * call.problem.has_dbias, *["sink"] * ("sink" in tensors)]
        gradients = dict(zip(names, call(**tensors, o=o, lse=lse, do=do), strict=True))
        if "bias" in gradients and gradients["bias"].shape != tensors["bias"].shape:
            gradients["bias"] = gradients["bias"].sum_to_size(tensors["bias"].shape)
        return None, None, *(gradients.get(name) if wanted[name] else None for name in context.names)
