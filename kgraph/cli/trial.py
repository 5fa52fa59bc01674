"""Running a plan once on random data, wherever it can run, and checking the result."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from kgraph.dtypes import as_dtype
from kgraph.errors import LimitError, ToolError
from kgraph.planning.gemm import Gemm, fixed_sizes
from kgraph.planning.plan import Plan
from kgraph.runtime import driver
from kgraph.runtime.buffers import DeviceArray, median_seconds
from kgraph.sim.run import check_affordable

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Trial:
    device: str
    seconds: float
    tflops: float | None
    relative_error: float
    tolerance: float
    correct: bool

    def __str__(self) -> str:
        if self.tflops is None:
            ran = f"simulated every thread in {self.seconds:.2f} s: no race, deadlock or bad access"
        else:
            ran = f"ran on {self.device}: {self.seconds * 1e6:.1f} us, {self.tflops:.3g} TFLOP/s with a warm cache"
        verdict = "correct" if self.correct else "WRONG"
        return (
            f"{ran}\n{verdict}: relative error {self.relative_error:.1e} against float64 (limit {self.tolerance:.0e})"
        )


def _gpu_for(plan: Plan) -> driver.Device | None:
    try:
        gpu = driver.device(0)
    except ToolError:
        return None
    return gpu if gpu.target == plan.stages[0].graph.kernel.target else None


def try_gemm(problem: Gemm, plan: Plan) -> Trial:
    gpu, dtype, random = _gpu_for(plan), as_dtype(problem.dtype).numpy, np.random.default_rng(0)
    shapes = (problem.m, problem.k), (problem.k, problem.n), (problem.m, problem.n)
    if gpu is None:
        try:
            check_affordable(plan.stages[0].graph, fixed_sizes(problem))
        except LimitError as limit:
            raise LimitError(f"{limit}. With --no-run, any size can be planned") from None
    elif math.prod(problem.batch_shape) * sum(map(math.prod, shapes)) * dtype.itemsize > gpu.memory_bytes:
        raise LimitError(f"the matrices do not fit in the memory of {gpu.name}. With --no-run, any size can be planned")

    def matrix(rows: int, columns: int, order: str) -> np.ndarray:
        stored = (*problem.batch_shape, *((rows, columns) if order == "r" else (columns, rows)))
        values = random.standard_normal(stored, np.float32).astype(dtype)
        return values if order == "r" else values.swapaxes(-1, -2)

    try:
        a, b, out = (matrix(*shape, order) for shape, order in zip(shapes, problem.layout, strict=True))
    except MemoryError:
        raise LimitError(
            "the matrices do not fit in this machine's memory; with --no-run, any size can be planned"
        ) from None
    out[...] = np.nan
    seconds, tflops = _run(plan, gpu, a, b, out), None
    if gpu:
        tflops = 2 * out.size * problem.k / seconds / 1e12
    rows = random.permutation(problem.m)[:_CHECKED_ROWS]
    reference = a[..., rows, :].astype(np.float64) @ b.astype(np.float64)
    error = float(np.linalg.norm(out[..., rows, :].astype(np.float64) - reference) / (np.linalg.norm(reference) or 1))
    tolerance = max(float(ml_dtypes.finfo(dtype).eps), 1e-6 * math.sqrt(problem.k))
    correct = error < tolerance and not np.isnan(out).any()
    return Trial(gpu.name if gpu else "simulator", seconds, tflops, error, tolerance, bool(correct))


def _run(plan: Plan, gpu: driver.Device | None, *arrays: Any) -> float:
    if gpu is None:
        start = time.perf_counter()
        plan(*arrays)
        return time.perf_counter() - start
    on_gpu = [DeviceArray(array) for array in arrays]
    seconds = median_seconds(lambda: plan(*on_gpu))
    on_gpu[-1].copy_back()
    return seconds
