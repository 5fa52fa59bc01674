"""The predicted bank conflicts and sectors of some kernels, beside the counters of Nsight Compute."""

from __future__ import annotations

import csv
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from kgraph import lang, passes
from kgraph.api.graphs import analyze, plan
from kgraph.bench.timing import torch_on_gpu
from kgraph.dtypes import DType
from kgraph.errors import ToolError
from kgraph.graph.kernel import KernelGraph
from kgraph.kernels.gemm import Matrices
from kgraph.kernels.gemm import gemm as library_gemm

_SIZES = {"M": 1400, "N": 1096, "K": 712}
# Each figure is the sum of some counters, less some others.
_COUNTERS = {
    "bank passes": (["memory_l1_wavefronts_shared"], []),
    "bank conflicts": (["memory_l1_wavefronts_shared"], ["memory_l1_wavefronts_shared_ideal"]),
    "sectors loaded": (
        ["l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", "l1tex__m_xbar2l1tex_read_sectors_mem_global_op_tma_ld.sum"],
        [],
    ),
    "sectors stored": (
        [
            "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
            "l1tex__m_l1tex2xbar_write_sectors_mem_global_op_tma_st.sum",
        ],
        [],
    ),
}


def _kernels() -> dict[str, KernelGraph]:
    @lang.kernel(x=lang.In("M N"), y=lang.Out("N M"))
    def transpose(x: lang.Tensor, y: lang.Tensor) -> None:
        i, j = lang.grid(x.shape[0], tile=64), lang.grid(x.shape[1], tile=64)
        y[j, i] = lang.through_shared(x[i, j]).T

    @lang.kernel(a=lang.In("M K"), b=lang.In("N K"), d=lang.Out("M N"))
    def gemm(a: lang.Tensor, b: lang.Tensor, d: lang.Tensor) -> None:
        i, j = lang.grid(d.shape[0], tile=64), lang.grid(d.shape[1], tile=64)
        total = lang.zeros(i, j)
        for k in lang.loop(a.shape[1], tile=32):
            total += a[i, k] @ b[j, k].T
        d[i, j] = total

    default = passes.default_pipeline()
    plain, by_threads = default.without("swizzle_shared"), default.without("select_bulk_copies", "stage_stores")
    narrow = library_gemm(Matrices(DType.BF16, DType.BF16), (128, 128, 64)).build()
    cases = {
        "transpose, plain": (transpose, plain),
        "transpose, padded": (transpose, default.insert(passes.pad_shared)),
        "transpose, swizzled": (transpose, default),
        "bf16 GEMM": (narrow, default),
        "bf16 GEMM, without TMA": (narrow, by_threads),
        "f32 GEMM, plain": (gemm, by_threads.without("swizzle_shared")),
        "f32 GEMM, swizzled": (gemm, by_threads),
    }
    return {name: pipeline.run(program)[-1] for name, (program, pipeline) in cases.items()}


def _predicted(graph: KernelGraph) -> dict[str, int]:
    names = {str(size) for parameter in graph.kernel.parameters for size in parameter.shape}
    accesses = analyze(graph, {name: _SIZES[name] for name in names}).accesses
    return {
        "bank passes": sum(a.transactions for a in accesses if a.level == "shared"),
        "bank conflicts": sum(a.bank_conflicts for a in accesses),
        "sectors loaded": sum(a.transactions for a in accesses if a.level == "global" and not a.is_store),
        "sectors stored": sum(a.transactions for a in accesses if a.level == "global" and a.is_store),
    }


def counters() -> Iterator[dict[str, Any]]:
    if not shutil.which("ncu"):
        raise ToolError("this benchmark needs Nsight Compute's ncu on the PATH, and an H100")
    metrics = ",".join(sorted({name for parts in _COUNTERS.values() for part in parts for name in part}))
    options = ["--csv", "--page", "raw", "--print-units", "base", "--clock-control", "none", "--metrics", metrics]
    command = ["ncu", *options, "--kernel-name", "regex:^(transpose|gemm)_kernel$", sys.executable, "-m", __name__]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    launches = list(csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"')))[
        1:
    ]  # units first
    kernels = _kernels()
    if done.returncode or len(launches) != len(kernels):
        raise ToolError(f"ncu failed:\n{done.stdout}{done.stderr}")
    for (name, graph), launch in zip(kernels.items(), launches, strict=True):
        for figure, predicted in _predicted(graph).items():
            added, taken = (
                sum(int(launch[counter].replace(",", "")) for counter in part) for part in _COUNTERS[figure]
            )
            yield {"kernel": name, "figure": figure, "predicted": predicted, "counted": added - taken}


def _launch_each() -> None:
    torch = torch_on_gpu()
    for graph in _kernels().values():
        inputs = [p for p in graph.kernel.parameters if p.is_read]
        shapes = [([_SIZES[str(size)] for size in p.shape], getattr(torch, p.dtype.numpy.name)) for p in inputs]
        plan(graph)(*(torch.randn(shape, device="cuda", dtype=dtype) for shape, dtype in shapes))
    torch.cuda.synchronize()


if __name__ == "__main__":
    _launch_each()
