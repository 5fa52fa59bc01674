"""GEMM, as a tile program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kgraph import lang
from kgraph.dtypes import DType
from kgraph.graph.kernel import KernelGraph
from kgraph.kernels.activations import Activation


@dataclass(frozen=True)
class GemmKernel:
    """out = activation(alpha * a @ b + beta * c + bias) + residual, with only the terms named in `extras`.

    Calling it builds its graph.
    """

    dtype: DType
    out_dtype: DType
    tile: tuple[int, int, int]
    batch_axes: int = 0
    extras: frozenset[str] = frozenset()  # of alpha, c (with beta), bias and residual
    activation: Activation | None = None

    def __call__(self) -> KernelGraph:
        tile_m, tile_n, tile_k = self.tile

        @lang.kernel(**self._declarations())
        def gemm(a: lang.Tensor, b: lang.Tensor, out: lang.Tensor, **extras: Any) -> None:
            batch = [lang.grid(size) for size in out.shape[:-2]]
            i, j = lang.grid(out.shape[-2], tile=tile_m), lang.grid(out.shape[-1], tile=tile_n)
            total = lang.zeros(i, j)
            for k in lang.loop(a.shape[-1], tile=tile_k):
                total += a[*batch, i, k] @ b[*batch, k, j]
            out[*batch, i, j] = self._epilogue(total, (*batch, i, j), **extras)

        return gemm

    def _epilogue(self, y: lang.Value, place: tuple[Any, ...], **extras: Any) -> lang.Value:
        if "alpha" in extras:
            y = y * extras["alpha"]
        if "c" in extras:
            y = y + extras["beta"] * extras["c"][place]
        if "bias" in extras:
            y = y + extras["bias"][place[-1]]
        if self.activation:
            y = self.activation(y)
        return y + extras["residual"][place] if "residual" in extras else y

    def _declarations(self) -> dict[str, Any]:
        batch = " ".join(f"B{axis}" for axis in range(self.batch_axes))
        like_out = lang.In(f"{batch} M N", self.out_dtype)
        optional = {"c": like_out, "bias": lang.In("N", self.out_dtype), "residual": like_out}
        return {
            "a": lang.In(f"{batch} M K", self.dtype),
            "b": lang.In(f"{batch} K N", self.dtype),
            **{name: declaration for name, declaration in optional.items() if name in self.extras},
            "out": lang.Out(f"{batch} M N", self.out_dtype),
            **{name: lang.Scalar() for name, term in (("alpha", "alpha"), ("beta", "c")) if term in self.extras},
        }
