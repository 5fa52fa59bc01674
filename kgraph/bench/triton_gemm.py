"""The peer in the toolchain benchmark: a masked GEMM in Triton."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _gemm(a, b, out, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = (tl.program_id(0) * TM + tl.arange(0, TM))[:, None]
    j = (tl.program_id(1) * TN + tl.arange(0, TN))[None, :]
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        depth = step * TK + tl.arange(0, TK)
        left = tl.load(a + i * k + depth[None, :], (i < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * n + j, (depth[:, None] < k) & (j < n), 0)
        total = tl.dot(left, right, total)
    tl.store(out + i * n + j, total.to(tl.float16), (i < m) & (j < n))


def interpret(a: np.ndarray, b: np.ndarray, tile: tuple[int, int, int]) -> np.ndarray:
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n, dtype=torch.float16)
    _gemm[triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])](
        torch.from_numpy(a), torch.from_numpy(b), out, m, n, k, *tile
    )
    return out.numpy()


def compile(tile: tuple[int, int, int]) -> Any:
    sides = dict(zip(("TM", "TN", "TK"), tile, strict=True))
    signature = (
        dict.fromkeys(("a", "b", "out"), "*fp16") | dict.fromkeys("mnk", "i32") | dict.fromkeys(sides, "constexpr")
    )
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(6)}
    return triton.compile(ASTSource(_gemm, signature, sides, aligned), target=GPUTarget("cuda", 90, 32))
