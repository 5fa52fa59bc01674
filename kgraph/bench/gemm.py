"""GEMM beside cuBLAS and Inductor. A is m x k and B is stored n x k, in bf16, summed in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from kgraph.api.matmul import matmul
from kgraph.bench.timing import OURS, Calls, Measurement, check_close, host_seconds, random, side_by_side, torch_on_gpu

Shape = tuple[int, int, int]

LARGE = [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096)]
LARGE += [(4096, 4096, 14336), (1536, 7168, 2304), (20480, 7168, 256)]
SKINNY = [(1, 4096, 4096), (16, 1536, 7168), (64, 14336, 4096), (256, 256, 8192), (16384, 64, 1024)]
RAGGED = [(1000, 1000, 1000), (4095, 4097, 4099), (2048, 50257, 768)]
FUSED = [(8192, 3072, 768), (4096, 4096, 4096)]


def _measure(shape: Shape, inputs: list[Any], reference: Callable[..., Any], calls: Calls) -> Measurement:
    """Check, time, and check again on fresh inputs: so a call cannot have kept anything from an earlier one."""
    workload = " x ".join(map(str, shape))
    check_close(workload, calls[OURS](), reference(*(x.float() for x in inputs)))
    seconds = side_by_side(calls)
    for x in inputs:
        x.normal_()
    check_close(workload, calls[OURS](), reference(*(x.float() for x in inputs)))
    return Measurement(workload, seconds, f"{2 * shape[0] * shape[1] * shape[2] / seconds[OURS] / 1e12:.3g} TFLOP/s")


def _plain(shapes: Sequence[Shape], target: str | None = None) -> Iterator[Measurement]:
    def product(a: Any, b: Any) -> Any:
        return a @ b.T

    for m, n, k in shapes:
        a, b = random((m, k), (n, k))
        calls = {OURS: partial(matmul, a, b.T, target=target), "cublas": partial(product, a, b)}
        yield _measure((m, n, k), [a, b], product, calls)


large, skinny, ragged = (partial(_plain, shapes) for shapes in (LARGE, SKINNY, RAGGED))
large_for_sm_80 = partial(_plain, LARGE, "sm_80")


def fused() -> Iterator[Measurement]:
    """gelu(A @ B.T + bias) + residual, with the erf form of GELU."""
    torch = torch_on_gpu()

    def eager(a: Any, b: Any, bias: Any, residual: Any) -> Any:
        return torch.nn.functional.gelu(torch.nn.functional.linear(a, b, bias)) + residual

    for m, n, k in FUSED:
        a, b, bias, residual = inputs = random((m, k), (n, k), (n,), (m, n))
        compiled = torch.compile(eager, mode="max-autotune-no-cudagraphs", dynamic=False)
        ours = partial(matmul, a, b.T, bias=bias, activation="gelu", residual=residual)
        yield _measure(
            (m, n, k),
            inputs,
            eager,
            {OURS: ours, "eager": partial(eager, *inputs), "inductor": partial(compiled, *inputs)},
        )


def host() -> Iterator[Measurement]:
    a, b = random((128, 128), (128, 128))
    check_close("host", matmul(a, b), a.float() @ b.float())
    yield Measurement(
        "a repeated call", host_seconds({OURS: partial(matmul, a, b), "torch.mm": partial(torch_on_gpu().mm, a, b)})
    )
