"""The one-call functions under PyTorch's autograd. This module is imported only for tensors that need it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from kgraph.errors import ArgumentError

if TYPE_CHECKING:
    from kgraph.api.attention_call import AttentionCall

wants_gradients = torch.is_grad_enabled


def differentiable_attention(call: AttentionCall, tensors: dict[str, Any], out: Any) -> Any:
    obstacles = {
        "out= is given": out is not None,
        "the keys are paged": call.problem.use_paged_kv,
        "the inputs have 8 bits": "8" in call.problem.data_type,
        "alibi_slopes requires one": getattr(tensors.get("alibi_slopes"), "requires_grad", False),
    }
    for obstacle in (text for text, present in obstacles.items() if present):
        raise ArgumentError(f"attention has no gradient where {obstacle}; detach the inputs, or use torch.no_grad()")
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
