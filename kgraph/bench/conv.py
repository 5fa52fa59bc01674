"""Convolution beside cuDNN, in bf16 with channels last."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from kgraph.api.conv import convolve
from kgraph.bench.timing import OURS, Measurement, check_close, random, side_by_side, torch_on_gpu
from kgraph.planning.conv import Conv

# Images, channels in, height and width, channels out, filter, stride, padding.
LAYERS = [(128, 64, 56, 64, 3, 1, 1), (128, 128, 28, 128, 3, 1, 1), (128, 256, 14, 256, 3, 1, 1)]
LAYERS += [(128, 256, 56, 512, 1, 2, 0), (128, 512, 7, 512, 3, 1, 1)]


def _by_cudnn(problem: Conv, x: Any, w: Any, dy: Any) -> Any:
    torch, (stride, padding) = torch_on_gpu(), (problem.stride, problem.padding)
    if problem.direction == "forward":
        return torch.nn.functional.conv2d(x, w, stride=stride, padding=padding)
    wanted = [problem.direction == "backward_data", problem.direction == "backward_weights", False]
    gradients = torch.ops.aten.convolution_backward(dy, x, w, None, stride, padding, [1, 1], False, [0, 0], 1, wanted)
    return gradients[wanted.index(True)]


def _layers(direction: str) -> Iterator[Measurement]:
    torch = torch_on_gpu()
    torch.backends.cudnn.benchmark = True
    for n, c, size, k, taps, stride, padding in LAYERS:
        problem = Conv(n, c, k, size, taps, stride, padding, dtype="bf16", direction=direction, deterministic=True)
        x, w, dy = tensors = [t.contiguous(memory_format=torch.channels_last) for t in random(*problem.shapes.values())]
        inputs = {"forward": (x, w), "backward_data": (dy, w), "backward_weights": (x, dy)}[direction]
        calls = {OURS: partial(convolve, problem, inputs, None, None), "cudnn": partial(_by_cudnn, problem, *tensors)}
        workload = f"{n} x {c} x {size} x {size} to {k}, {taps} x {taps}" + f", stride {stride}" * (stride > 1)
        check_close(workload, calls[OURS](), calls["cudnn"]().float())
        seconds = side_by_side(calls)
        for tensor in tensors:
            tensor.normal_()
        check_close(workload, calls[OURS](), calls["cudnn"]().float())
        yield Measurement(workload, seconds, f"{problem.flops / seconds[OURS] / 1e12:.3g} TFLOP/s")


forward, data, weights = (partial(_layers, way) for way in ("forward", "backward_data", "backward_weights"))
