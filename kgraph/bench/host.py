"""What a repeated call costs the host, beside PyTorch's own, on sizes too small to keep the GPU busy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from kgraph.api.attention import attention
from kgraph.api.matmul import matmul
from kgraph.bench.timing import OURS, Calls, Measurement, check_close, host_seconds, random, torch_on_gpu


def host() -> Iterator[Measurement]:
    torch = torch_on_gpu()
    a, b, gradient, *qkv = random((128, 128), (128, 128), *[(1, 2, 128, 64)] * 4)
    yield _measured("matmul", {OURS: partial(matmul, a, b), "pytorch": partial(torch.mm, a, b)})
    functions: dict[str, Any] = {OURS: attention, "pytorch": torch.nn.functional.scaled_dot_product_attention}
    yield _measured("attention", {name: partial(function, *qkv) for name, function in functions.items()})
    qkv = [x.requires_grad_() for x in qkv]
    grad = partial(torch.autograd.grad, inputs=qkv, grad_outputs=gradient, retain_graph=True)
    yield _measured("its backward pass", {name: partial(grad, function(*qkv)) for name, function in functions.items()})


def _measured(workload: str, calls: Calls) -> Measurement:
    check_close(workload, calls[OURS](), calls["pytorch"](), tolerance=1e-2)
    return Measurement(workload, host_seconds(calls))
