"""Tensile's predicates, under its names. All are plain data, and combine with &, | and ~.

A size index counts through [M, N, batch, K].
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kgraph.dtypes import as_dtype
from kgraph.errors import ArgumentError
from kgraph.graph.sizes import tile_count
from kgraph.planning.gemm import Gemm
from kgraph.planning.predicates import And, Compare, Not, Or, Predicate, Refusal
from kgraph.planning.selection.query import SIZES, Query, field_names, processor_name

__all__ = [
    "AMDGPU", "Always", "And", "BatchSizeEqual", "BatchSizeMultiple", "BetaOne", "BetaZero", "BoundSizeMultiple",
    "CEqualsD", "CUCount", "CUEfficiency", "EqualityMatching", "Field", "Free0SizeMultiple", "Free1SizeMultiple",
    "IsAPU", "MaxProblemSizeGreaterThan", "Never", "Not", "OperationIdentifierEqual", "Or", "OutputTilesAtMost",
    "Predicate", "Processor", "Same", "SizeEqual", "SizeGreaterThan", "SizeInRange", "SizeLessThan", "SizeMultiple",
    "StrideAEqual", "StrideBEqual", "StrideCEqual", "StrideDEqual", "TargetProcessor", "TypesEqual",
]  # fmt: skip

_UNBOUNDED = 2**64 - 1
_CU_EFFICIENCY_FLOPS = 2 * 1500**3


class Field(Compare):
    """A field of the problem or the hardware against a constant: Field("lda", "multiple of", 8)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field not in field_names():
            raise ArgumentError(f"no field is called {self.field!r}; choose from {', '.join(field_names())}")

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        return super().refusals(Query.of(subject))


@dataclass(frozen=True)
class OutputTilesAtMost(Predicate):
    """Tiles of this size must cover one M x N matrix with at most `count`."""

    tile_m: int
    tile_n: int
    count: int

    def __post_init__(self) -> None:
        if min(self.tile_m, self.tile_n) < 1:
            raise ArgumentError(f"a tile cannot be {self.tile_m} x {self.tile_n}")

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        query = Query.of(subject)
        tiles = tile_count(query.m, self.tile_m) * tile_count(query.n, self.tile_n)
        if tiles > self.count:
            yield Refusal("output tiles", f"are {tiles}, but must be at most {self.count}")

    def __str__(self) -> str:
        return f"at most {self.count} tiles of {self.tile_m} x {self.tile_n}"


def Always() -> Predicate:
    return And()


def Never() -> Predicate:
    return Or()


def Same(problem: Gemm, *fields: str) -> Predicate:
    """These fields have the values that they have in `problem`."""
    query = Query(problem)
    return And(tuple(Field(name, "==", getattr(query, name, False)) for name in fields))


def AMDGPU(predicate: Predicate | None = None) -> Predicate:
    amd = Field("is_amd", "==", True)
    return amd if predicate is None else amd & predicate


def Processor(name: str) -> Predicate:
    return Field("processor", "==", processor_name(name))


def TargetProcessor(name: str) -> Predicate:
    """Code for gfx900 also runs on every later AMD GPU."""
    return Field("gfx_version", ">=", 0x900) if processor_name(name) == "gfx900" else Processor(name)


def CUCount(count: int) -> Predicate:
    return Field("cu_count", "==", count)


def IsAPU(value: bool = True) -> Predicate:
    return Field("is_apu", "==", bool(value))


def _size(index: int) -> str:
    if index not in range(len(SIZES)):
        raise ArgumentError(f"a size index is 0 (M), 1 (N), 2 (batch) or 3 (K); not {index!r}")
    return SIZES[index]


def SizeInRange(index: int, min: int = 0, max: int = _UNBOUNDED) -> Predicate:
    """min <= size < max."""
    lower = Field(_size(index), ">=", min)
    return lower if max == _UNBOUNDED else lower & SizeLessThan(index, max)


def SizeEqual(index: int, value: int) -> Predicate:
    return Field(_size(index), "==", value)


def SizeMultiple(index: int, value: int) -> Predicate:
    return Field(_size(index), "multiple of", value)


def SizeGreaterThan(index: int, value: int) -> Predicate:
    return Field(_size(index), ">", value)


def SizeLessThan(index: int, value: int) -> Predicate:
    return Field(_size(index), "<", value)


def MaxProblemSizeGreaterThan(value: int) -> Predicate:
    """M or N is."""
    return Field("max_free_size", ">", value)


def Free0SizeMultiple(value: int) -> Predicate:
    return SizeMultiple(0, value)


def Free1SizeMultiple(value: int) -> Predicate:
    return SizeMultiple(1, value)


def BatchSizeMultiple(value: int) -> Predicate:
    return SizeMultiple(2, value)


def BoundSizeMultiple(value: int) -> Predicate:
    return SizeMultiple(3, value)


def BatchSizeEqual(value: int) -> Predicate:
    return SizeEqual(2, value)


def _stride_equal(tensor: str, index: int, value: int) -> Predicate:
    if index not in range(3):
        raise ArgumentError(f"a stride index is 0, 1 (the leading dimension) or 2 (the batch); not {index!r}")
    if index == 0:
        return Always() if value == 1 else Never()
    return Field(f"ld{tensor}" if index == 1 else f"batch_stride_{tensor}", "==", value)


def StrideAEqual(index: int, value: int) -> Predicate:
    return _stride_equal("a", index, value)


def StrideBEqual(index: int, value: int) -> Predicate:
    return _stride_equal("b", index, value)


def StrideCEqual(index: int, value: int) -> Predicate:
    return _stride_equal("c", index, value)


StrideDEqual = StrideCEqual  # a Gemm has one leading dimension for both


def BetaZero() -> Predicate:
    return Field("beta", "==", 0)


def BetaOne() -> Predicate:
    return Field("beta", "==", 1)


def CEqualsD() -> Predicate:
    return Field("c_equals_d", "==", True)


def TypesEqual(a: object, b: object = None, out: object = None) -> Predicate:
    """B, and the output with C, are by default of A's type."""
    types = {"a_type": a, "b_type": b or a, "out_type": out or a}
    return And(tuple(Field(name, "==", as_dtype(dtype).value) for name, dtype in types.items()))


def OperationIdentifierEqual(identifier: str) -> Predicate:
    return Field("operation", "==", identifier)


def CUEfficiency() -> Predicate:
    small = Field("flops", "<", _CU_EFFICIENCY_FLOPS)
    return Field("cu_efficiency", "==", True) | (Field("auto_metric", "==", True) & small)


EqualityMatching = Always
