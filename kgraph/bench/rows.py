"""The gallery's kernels that memory bounds, beside PyTorch's own and Inductor's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kgraph import gallery
from kgraph.api.graphs import plan
from kgraph.bench.timing import OURS, Contest, random, torch_on_gpu
from kgraph.graph.kernel import KernelGraph


def _contest(kernel: KernelGraph, eager: Callable[..., Any], inputs: list[Any], tolerance: float = 1e-2) -> Contest:
    torch = torch_on_gpu()
    torch.compiler.reset()
    functions = {OURS: plan(kernel), "eager": eager, "inductor": torch.compile(eager, dynamic=False, fullgraph=True)}
    calls, results = {name: partial(each, *inputs) for name, each in functions.items()}, eager(*inputs)
    moved = sum(x.nbytes for x in (*inputs, *(results if isinstance(results, tuple) else [results])))
    workload = f"{kernel.kernel.name} {' x '.join(map(str, inputs[0].shape))}"
    return Contest(workload, inputs, lambda: calls, calls["eager"], moved, "TB/s", tolerance)


def rms_norm(rows: int, width: int) -> Contest:
    torch = torch_on_gpu()

    def eager(x: Any, residual: Any, weight: Any) -> Any:
        summed = x + residual
        return torch.nn.functional.rms_norm(summed, weight.shape, weight, 1e-5), summed

    return _contest(gallery.rms_norm(width), eager, random((rows, width), (rows, width), (width,)))


def layer_norm_backward(rows: int, width: int) -> Contest:
    torch, (dy, x, weight) = torch_on_gpu(), random((rows, width), (rows, width), (width,))
    _, mean, rstd = torch.native_layer_norm(x, [width], weight, weight, 1e-5)

    def eager(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any) -> Any:
        statistics = mean[:, None], rstd[:, None]
        return torch.ops.aten.native_layer_norm_backward(dy, x, [width], *statistics, weight, weight, [True] * 3)

    return _contest(gallery.layer_norm_backward(width), eager, [dy, x, mean[:, 0], rstd[:, 0], weight])


def softmax(rows: int, width: int) -> Contest:
    return _contest(gallery.softmax(width), lambda x: x.softmax(1), random((rows, width), dtype="f32"))


def cross_entropy(rows: int, classes: int) -> Contest:
    torch, (logits,) = torch_on_gpu(), random((rows, classes))

    def eager(x: Any, labels: Any) -> Any:
        logs, is_label = x.float().log_softmax(1), torch.arange(classes, device=x.device) == labels[:, None]
        return -logs.gather(1, labels[:, None]), (logs.exp() - is_label.float()).to(x.dtype)

    return _contest(gallery.cross_entropy(), eager, [logits, torch.randint(classes, (rows,), device=logits.device)])


def swiglu_to_fp8(rows: int, width: int) -> Contest:
    torch = torch_on_gpu()

    def eager(gate: Any, up: Any) -> Any:
        y = (torch.nn.functional.silu(gate.float()) * up).unflatten(1, (-1, 128))
        scale = y.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
        return (y / scale).to(torch.float8_e4m3fn), scale

    return _contest(gallery.swiglu_to_fp8(), eager, random((rows, width), (rows, width)))


def rope(tokens: int, heads: int, depth: int) -> Contest:
    torch = torch_on_gpu()

    def eager(x: Any, cos: Any, sin: Any) -> Any:
        a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    angles = random((tokens, depth // 2), (tokens, depth // 2), dtype="f32")
    return _contest(gallery.rope(depth, heads), eager, [*random((tokens, heads, depth)), *angles])


def cumsum(rows: int, width: int) -> Contest:
    return _contest(gallery.cumsum(), lambda x: x.cumsum(1), random((rows, width), dtype="f32"))


def sort(rows: int, width: int) -> Contest:
    return _contest(gallery.sort(width), lambda x: tuple(x.sort(1)), random((rows, width), dtype="f32"))
