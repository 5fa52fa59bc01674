"""GEMM: matrices as the operands of a product, and the copy that packs one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgraph import lang
from kgraph.dtypes import DType
from kgraph.graph.descriptors import LINE_BYTES
from kgraph.graph.sizes import Size, size_symbol, tile_count
from kgraph.kernels.activations import Activation
from kgraph.kernels.products import Operands, count
from kgraph.kernels.program import Declarations, Tensors, TileProgram
from kgraph.lang.program import Declaration

M, N, K = map(size_symbol, "MNK")


@dataclass(frozen=True)
class Matrices(Operands):
    """out = activation(alpha * scale_a * (a @ b) * scale_b + beta * c + bias) + residual, with only the `extras`."""

    dtype: DType
    out_dtype: DType
    batch_axes: int = 0
    extras: frozenset[str] = frozenset()  # of alpha, scales, c (with beta), bias and residual
    activation: Activation | None = None
    packed: frozenset[str] = frozenset()  # of a and b: those that are read from a `Pack`
    name = "gemm"

    def sizes(self) -> tuple[tuple[Size, ...], Size, Size, Size]:
        return tuple(size_symbol(f"B{axis}") for axis in range(self.batch_axes)), M, N, K

    def operand(self, name: str, kind: type[Declaration], packed: bool) -> Declarations:
        """A packed operand has a line along K for each of its rows or columns, filled out with zeros."""
        batch, line = self.sizes()[0], LINE_BYTES // self.dtype.bytes
        if packed:
            return {f"{name}_packed": kind((*batch, M if name == "a" else N, tile_count(K, line) * line), self.dtype)}
        return {name: kind((*batch, M, K) if name == "a" else (*batch, K, N), self.dtype)}

    def factors(self) -> Declarations:
        return self.operand("a", lang.In, "a" in self.packed) | self.operand("b", lang.In, "b" in self.packed)

    def results(self, kind: type[Declaration]) -> Declarations:
        shape = (*self.sizes()[0], M, N)
        optional: dict[str, Declarations] = {
            "scales": {"scale_a": lang.In((M,)), "scale_b": lang.In((N,))},
            "c": {"c": lang.In(shape, self.out_dtype)},
            "bias": {"bias": lang.In((N,), self.out_dtype)},
            "residual": {"residual": lang.In(shape, self.out_dtype)},
        }
        tensors = {name: x for extra, group in optional.items() if extra in self.extras for name, x in group.items()}
        scalars = {name: lang.Scalar() for name, extra in (("alpha", "alpha"), ("beta", "c")) if extra in self.extras}
        return {**tensors, "out": kind(shape, self.out_dtype), **scalars}

    def left(self, t: Tensors, batch: Sequence[Any], i: lang.Span, k: lang.Span) -> lang.Value:
        return t["a_packed" if "a" in self.packed else "a"][*batch, i, k]

    def right(self, t: Tensors, batch: Sequence[Any], k: lang.Span, j: lang.Span) -> lang.Value:
        return t["b_packed"][*batch, j, k] if "b" in self.packed else t["b"][*batch, k, j]

    def finish(self, t: Tensors, batch: Sequence[Any], i: lang.Span, j: lang.Span, total: lang.Value) -> None:
        y, residual = total, t["residual"][*batch, i, j] if "residual" in t else None  # early, to hide its latency
        if "scale_a" in t:
            y = y * t["scale_a"][i] * t["scale_b"][j]
        if "alpha" in t:
            y = y * t["alpha"]
        if "c" in t:
            y = y + t["beta"] * t["c"][*batch, i, j]
        if "bias" in t:
            y = y + t["bias"][j]
        if self.activation:
            y = self.activation(y)
        t["out"][*batch, i, j] = y if residual is None else y + residual


_PACK_TILES = {False: (8, 256), True: (64, 64)}  # lines, and elements along K; by whether the operand is turned


@dataclass(frozen=True)
class Pack(TileProgram):
    """Copies operands, from any strides, to where the copy engine and the matrix units can take them."""

    matrices: Matrices
    turned: tuple[tuple[str, bool], ...]  # for each operand, whether it is contiguous across K
    name = "pack"

    def declarations(self) -> Declarations:
        kinds = ((lang.In, False), (lang.Out, True))
        return {
            key: x for kind in kinds for name, _ in self.turned for key, x in self.matrices.operand(name, *kind).items()
        }

    def body(self, t: Tensors) -> None:
        """One grid runs through the tiles of both."""
        batch = [lang.grid(size) for size in self.matrices.sizes()[0]]
        counts = [
            tuple(map(tile_count, t[f"{name}_packed"].shape[-2:], _PACK_TILES[turns])) for name, turns in self.turned
        ]
        number = lang.grid(sum(down * across for down, across in counts))
        for (name, turns), (down, across) in zip(self.turned, counts, strict=True):
            with lang.when((number >= 0) & (number < down * across)):
                own, (lines, depth) = count(number), _PACK_TILES[turns]
                line = lang.Span(count(own // across) * lines, lines).along(0)
                k = lang.Span(count(own % across) * depth, depth).along(1)
                tile = t[name][*batch, *((line, k) if name == "a" else (k, line))]
                t[f"{name}_packed"][*batch, line, k] = lang.through_shared(tile)  # so the stores are wide
            number = number - down * across
