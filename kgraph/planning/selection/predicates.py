"""Tensile's predicates, under its names. All are plain data, and combine with &, | and ~.

A size index counts through [M, N, batch, K].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kgraph.dtypes import as_dtype
from kgraph.errors import ArgumentError
from kgraph.planning.gemm import Gemm
from kgraph.planning.predicates import And, Compare, Not, Or, Predicate, Refusal
from kgraph.planning.selection.query import SIZES, Query, field_names, processor_name

__all__ = [
    "AMDGPU", "Always", "And", "BatchSizeEqual", "BatchSizeMultiple", "BetaOne", "BetaZero", "BoundSizeMultiple",
    "CEqualsD", "CUCount", "CUEfficiency", "EqualityMatching", "Field", "Free0SizeMultiple", "Free1SizeMultiple",
    "IsAPU", "MaxProblemSizeGreaterThan", "Never", "Not", "OperationIdentifierEqual", "Or",
    "Predicate", "Processor", "Same", "SizeEqual", "SizeGreaterThan", "SizeInRange", "SizeLessThan", "SizeMultiple",
    "StrideAEqual", "StrideBEqual", "StrideCEqual", "StrideDEqual", "TargetProcessor", "TypesEqual",
]  # fmt: skip

_UNBOUNDED = 2**64 - 1
_CU_EFFICIENCY_FLOPS = 2 * 1500**3


class Field(Compare):
    """A field of the problem or the hardware against a constant, as in `Field("lda", "multiple of", 8)`.

    The other relations are ==, <, <=, > and >=. `source` says who asks for it, and is quoted in a refusal.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field not in field_names():
            raise ArgumentError(f"no field is called {self.field!r}; choose from {', '.join(field_names())}")

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        return super().refusals(Query.of(subject))


def Always() -> Predicate:
    """Holds of everything."""
    return And()


def Never() -> Predicate:
    """Holds of nothing."""
    return Or()


def Same(problem: Gemm, *fields: str) -> Predicate:
    """The named fields have the values that they have in `problem`."""
    query = Query(problem)
    return And(tuple(Field(name, "==", getattr(query, name, False)) for name in fields))


def AMDGPU(predicate: Predicate | None = None) -> Predicate:
    """The hardware is an AMD GPU, of which `predicate` also holds."""
    amd = Field("is_amd", "==", True)
    return amd if predicate is None else amd & predicate


def Processor(name: str) -> Predicate:
    """The hardware's processor is `name`, such as "gfx942" or "sm_90"."""
    return Field("processor", "==", processor_name(name))


def TargetProcessor(name: str) -> Predicate:
    """Code for the processor `name` runs on the hardware. That for gfx900 runs on every later AMD GPU too."""
    return Field("gfx_version", ">=", 0x900) if processor_name(name) == "gfx900" else Processor(name)


def CUCount(count: int) -> Predicate:
    """The hardware has exactly `count` compute units, or multiprocessors."""
    return Field("cu_count", "==", count)


def IsAPU(value: bool = True) -> Predicate:
    """The hardware is an APU; or, with False, is not."""
    return Field("is_apu", "==", bool(value))


def _size(index: int) -> str:
    if index not in range(len(SIZES)):
        raise ArgumentError(f"a size index is 0 (M), 1 (N), 2 (batch) or 3 (K); not {index!r}")
    return SIZES[index]


def SizeInRange(index: int, min: int = 0, max: int = _UNBOUNDED) -> Predicate:
    """Size `index`, of (M, N, batch, K), is at least `min` and less than `max`."""
    lower = Field(_size(index), ">=", min)
    return lower if max == _UNBOUNDED else lower & SizeLessThan(index, max)


def SizeEqual(index: int, value: int) -> Predicate:
    """Size `index`, of (M, N, batch, K), is `value`."""
    return Field(_size(index), "==", value)


def SizeMultiple(index: int, value: int) -> Predicate:
    """Size `index`, of (M, N, batch, K), is a multiple of `value`."""
    return Field(_size(index), "multiple of", value)


def SizeGreaterThan(index: int, value: int) -> Predicate:
    """Size `index`, of (M, N, batch, K), is more than `value`."""
    return Field(_size(index), ">", value)


def SizeLessThan(index: int, value: int) -> Predicate:
    """Size `index`, of (M, N, batch, K), is less than `value`."""
    return Field(_size(index), "<", value)


def MaxProblemSizeGreaterThan(value: int) -> Predicate:
    """M or N is more than `value`."""
    return Field("max_free_size", ">", value)


def Free0SizeMultiple(value: int) -> Predicate:
    """M is a multiple of `value`."""
    return SizeMultiple(0, value)


def Free1SizeMultiple(value: int) -> Predicate:
    """N is a multiple of `value`."""
    return SizeMultiple(1, value)


def BatchSizeMultiple(value: int) -> Predicate:
    """The batch is a multiple of `value`."""
    return SizeMultiple(2, value)


def BoundSizeMultiple(value: int) -> Predicate:
    """K is a multiple of `value`."""
    return SizeMultiple(3, value)


def BatchSizeEqual(value: int) -> Predicate:
    """The batch is `value`."""
    return SizeEqual(2, value)


def _stride_equal(tensor: str, index: int, value: int) -> Predicate:
    if index not in range(3):
        raise ArgumentError(f"a stride index is 0, 1 (the leading dimension) or 2 (the batch); not {index!r}")
    if index == 0:
        return Always() if value == 1 else Never()
    return Field(f"ld{tensor}" if index == 1 else f"batch_stride_{tensor}", "==", value)


def StrideAEqual(index: int, value: int) -> Predicate:
    """A's stride along `index` (0 rows, 1 columns, 2 batch, as it is stored) is `value`."""
    return _stride_equal("a", index, value)


def StrideBEqual(index: int, value: int) -> Predicate:
    """B's stride along `index` (0 rows, 1 columns, 2 batch, as it is stored) is `value`."""
    return _stride_equal("b", index, value)


def StrideCEqual(index: int, value: int) -> Predicate:
    """C's stride along `index` (0 rows, 1 columns, 2 batch, as it is stored) is `value`."""
    return _stride_equal("c", index, value)


def StrideDEqual(index: int, value: int) -> Predicate:
    """The same as `StrideCEqual`, since a Gemm has one leading dimension for C and D."""
    return StrideCEqual(index, value)


def BetaZero() -> Predicate:
    """Beta is 0."""
    return Field("beta", "==", 0)


def BetaOne() -> Predicate:
    """Beta is 1."""
    return Field("beta", "==", 1)


def CEqualsD() -> Predicate:
    """C and D are one buffer: the problem has the mode "c_equals_d"."""
    return Field("c_equals_d", "==", True)


def TypesEqual(a: object, b: object = None, out: object = None) -> Predicate:
    """A, B and the output have these types. The last two are by default A's."""
    types = {"a_type": a, "b_type": b or a, "out_type": out or a}
    return And(tuple(Field(name, "==", as_dtype(dtype).value) for name, dtype in types.items()))


def OperationIdentifierEqual(identifier: str) -> Predicate:
    """The problem's `operation_identifier` is `identifier`."""
    return Field("operation", "==", identifier)


def CUEfficiency() -> Predicate:
    """The problem has the mode "cu_efficiency"; or "auto_metric", and is smaller than a cube of side 1500."""
    small = Field("flops", "<", _CU_EFFICIENCY_FLOPS)
    return Field("cu_efficiency", "==", True) | (Field("auto_metric", "==", True) & small)


def EqualityMatching() -> Predicate:
    """Holds of everything. Tensile marks the row of an equality table with it."""
    return Always()
