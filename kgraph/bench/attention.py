"""Attention beside cuDNN and PyTorch's FlashAttention-2, in bf16."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kgraph.api.attention import attention
from kgraph.bench.timing import OURS, Measurement, check_close, random, side_by_side, torch_on_gpu

# (batch, heads, length, head dim, causal)
PREFILL = [(8, 16, 2048, 128, False), (8, 16, 2048, 128, True), (2, 16, 8192, 128, False), (2, 16, 8192, 128, True)]
PREFILL += [(4, 32, 4096, 64, True)]
# (batch, query heads, KV heads, KV length, head dim), with one query token
DECODE = [(1, 32, 8, 32768, 128), (32, 32, 8, 4096, 128)]
_TOLERANCE = 1e-2


def _through(backend: str, q: Any, k: Any, v: Any, causal: bool) -> Any:
    nn = torch_on_gpu().nn
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        return nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


_CONTENDERS: dict[str, Callable[..., Any]] = {
    OURS: attention,
    "cudnn": partial(_through, "CUDNN_ATTENTION"),
    "flash2": partial(_through, "FLASH_ATTENTION"),
}
_FOR_SM_80 = {OURS: partial(attention, target="sm_80"), "flash2": _CONTENDERS["flash2"]}  # the same instructions


def _checked_times(workload: str, inputs: list[Any], make_calls: Callable[[], dict[str, Any]]) -> dict[str, float]:
    """kgraph must agree with FlashAttention-2 before the timing, and on fresh inputs after it."""

    def check(calls: dict[str, Any]) -> None:
        for ours, theirs in zip(calls[OURS](), calls["flash2"](), strict=True):
            check_close(workload, ours, theirs.float(), _TOLERANCE)

    check(calls := make_calls())
    seconds = side_by_side(calls)
    for x in inputs:
        x.data.normal_()
    check(make_calls())
    return seconds


def _forward_calls(qkv: list[Any], causal: bool, contenders: dict[str, Any] = _CONTENDERS) -> dict[str, Any]:
    return {name: partial(function, *qkv, causal=causal) for name, function in contenders.items()}


def _backward_calls(qkv: list[Any], gradient: Any, causal: bool, contenders: dict[str, Any]) -> dict[str, Any]:
    grad = partial(torch_on_gpu().autograd.grad, inputs=qkv, grad_outputs=gradient, retain_graph=True)
    return {name: partial(grad, call()) for name, call in _forward_calls(qkv, causal, contenders).items()}


def _prefill(is_backward: bool, contenders: dict[str, Any] = _CONTENDERS) -> Iterator[Measurement]:
    for batch, heads, length, dim, causal in PREFILL:
        *qkv, gradient = inputs = random(*[(batch, heads, length, dim)] * 4)
        workload = f"{batch} x {heads} x {length} x {dim}{' causal' * causal}"
        qkv = [x.requires_grad_(is_backward) for x in qkv]
        calls = partial(_backward_calls, qkv, gradient) if is_backward else partial(_forward_calls, qkv)
        seconds = _checked_times(workload, inputs, partial(calls, causal, contenders))
        flops = (10 if is_backward else 4) * batch * heads * length**2 * dim / (1 + causal)
        yield Measurement(workload, seconds, f"{flops / seconds[OURS] / 1e12:.0f} TFLOP/s")


forward, backward = partial(_prefill, False), partial(_prefill, True)
forward_for_sm_80, backward_for_sm_80 = partial(forward, _FOR_SM_80), partial(backward, _FOR_SM_80)


def decode() -> Iterator[Measurement]:
    for batch, heads, kv_heads, length, dim in DECODE:
        qkv = random((batch, heads, 1, dim), *[(batch, kv_heads, length, dim)] * 2)
        workload = f"{batch} x {heads}/{kv_heads} x {length} x {dim}"
        seconds = _checked_times(workload, qkv, partial(_forward_calls, qkv, False))
        yield Measurement(workload, seconds, f"{2 * qkv[1].nbytes / seconds[OURS] / 1e12:.2f} TB/s")
