"""The conditions under which a logic file's solution can run, derived from its fields."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kgraph.graph.sizes import tile_count
from kgraph.planning.predicates import And, Predicate, Refusal
from kgraph.planning.selection import predicates
from kgraph.planning.selection.predicates import Field
from kgraph.planning.selection.query import SIZES, Query
from kgraph.planning.selection.tensile.problem_type import ProblemType, bits

ELEMENT_MULTIPLES = {
    "AssertFree0ElementMultiple": "m",
    "AssertFree1ElementMultiple": "n",
    "AssertSummationElementMultiple": "k",
}
SIZE_RELATIONS = {
    "AssertSizeEqual": "==",
    "AssertSizeGreaterThan": ">",
    "AssertSizeLessThan": "<",
    "AssertSizeMultiple": "multiple of",
}
STRIDES = {f"AssertStride{tensor}Equal": getattr(predicates, f"Stride{tensor}Equal") for tensor in "ABCD"}
_BUFFER_BITS = 8 * 2**32  # a buffer instruction's offset has 32 bits, and counts bytes
_LITE_WORKSPACE = 128 * 2**20
_SYNCHRONIZER_SLOTS = 40960
_MULTIPLE_BUFFERS = ("MultipleBuffer", "MultipleBufferSingleKernel")


@dataclass(frozen=True)
class _OutputTilesAtMost(Predicate):
    """Tiles of this size must cover one M x N matrix with at most `count`."""

    tile_m: int
    tile_n: int
    count: int

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        query = Query.of(subject)
        tiles = tile_count(query.m, self.tile_m) * tile_count(query.n, self.tile_n)
        if tiles > self.count:
            yield Refusal("output tiles", f"are {tiles}, but must be at most {self.count}")

    def __str__(self) -> str:
        return f"at most {self.count} tiles of {self.tile_m} x {self.tile_n}"


@dataclass(frozen=True, eq=False)
class SolutionRules(Predicate):
    """The conditions are worked out on first use, since a query meets few of a library's solutions."""

    problem_type: ProblemType
    fields: Mapping[str, Any]

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        return self._conditions.refusals(Query.of(subject))

    def __str__(self) -> str:
        return str(self._conditions)

    @cached_property
    def _conditions(self) -> Predicate:
        kind = self.problem_type
        shared = kind.hardware, predicates.OperationIdentifierEqual(kind.operation), kind.types, kind.features
        return And((*self._assertions(), *self._addressing(), *self._splitting(), *self._mapping(), *shared))

    def _assertions(self) -> Iterator[Predicate]:
        get = self.fields.get
        for key, size in ELEMENT_MULTIPLES.items():
            if get(key, 1) > 1:
                yield Field(size, "multiple of", get(key, 1), key)
        for key, relation in SIZE_RELATIONS.items():
            yield from (Field(SIZES[int(index)], relation, value, key) for index, value in get(key, {}).items())
        for key, stride_equal in STRIDES.items():
            yield from (stride_equal(int(index), value) for index, value in get(key, {}).items())
        for key, name in (("AssertAlphaValue", "alpha"), ("AssertBetaValue", "beta"), ("AssertCEqualsD", "c_equals_d")):
            if get(key):
                yield Field(name, "==", self.fields[key], key)
        for key, relation in (("AssertAIGreaterThanEqual", ">="), ("AssertAILessThanEqual", "<=")):
            if get(key, 0) > 0:
                yield Field("arithmetic_intensity", relation, self.fields[key], key)

    def _addressing(self) -> Iterator[Predicate]:
        kind, get = self.problem_type, self.fields.get
        tile_m, tile_n, depth = get("MacroTile0", 0), get("MacroTile1", 0), get("DepthU", 0)
        operands = (
            ("A", "m", "AssertFree0ElementMultiple", kind.a_type, not kind.trans_a, tile_m),
            ("B", "n", "AssertFree1ElementMultiple", kind.b_type, kind.trans_b, tile_n),
        )
        for operand, size, multiple, dtype, size_is_contiguous, tile in operands:
            key = f"Global{'Read' if kind.is_lite else 'Load'}VectorWidth{operand}"
            width = get(key, 0) if size_is_contiguous else 0
            if width > 0 and dtype != "i8x4":
                yield Field(size, ">=", width, key)
            if get("BufferLoad", True):
                lines, shift = depth if size_is_contiguous else tile, width if get(multiple, 1) < width else 0
                yield _fits_buffer(f"ld{operand.lower()}", lines, shift, dtype, "BufferLoad")
        if kind.is_lite and get("BufferLoad", True):
            yield predicates.BetaZero() | _fits_buffer("ldc", tile_n, 0, kind.out_type, "BufferLoad")
        if get("BufferStore", True):
            lines = min(tile_n, get("AssertSizeLessThan", {}).get("1", math.inf) - 1)
            yield _fits_buffer("ldc", lines, 0, kind.out_type, "BufferStore")

    def _splitting(self) -> Iterator[Predicate]:
        kind, get = self.problem_type, self.fields.get
        splits, source = get("GlobalSplitU", 1), f"GlobalSplitU {get('GlobalSplitU', 1)}"
        algorithm = get("GlobalSplitUAlgorithm", "MultipleBuffer" if kind.is_lite else "SingleBuffer")
        needs_buffer = algorithm in _MULTIPLE_BUFFERS or kind.compute_type != kind.out_type
        accumulation = algorithm if splits > 1 and needs_buffer else None
        if kind.is_lite:
            if accumulation:
                yield Field("k", ">=", 32 * splits, source)
            if accumulation in _MULTIPLE_BUFFERS:
                partials = bits(kind.compute_type) // 8 * splits or 1
                yield Field("workspace_per_element", ">=", partials, source)
                yield Field("output_elements", "<=", _LITE_WORKSPACE // partials, f"{source}, in 128 MiB")
        else:
            accumulation = get("_GlobalAccumulation", accumulation)
            if accumulation and not get("StreamK"):
                yield Field("k", ">=", get("MinKForGSU", 256) * splits, source)
            if get("_WorkspaceSizePerElemC") and not get("StreamK"):
                yield Field("workspace_per_element", ">=", self.fields["_WorkspaceSizePerElemC"], source)
        if splits > 1 and accumulation != "MultipleBuffer":
            yield Field("deterministic", "==", False, source)
        if get("StreamKAtomic"):
            yield Field("deterministic", "==", False, "StreamKAtomic")
        if kind.is_lite and algorithm == "MultipleBufferSingleKernel":
            yield from self._synchronizer()

    def _synchronizer(self) -> Iterator[Predicate]:
        get = self.fields.get
        per_store = get("NumElementsPerBatchStore", 0)
        stores = get("NumElementsPerThread", 0) // per_store if per_store else 1
        slots = math.prod(get("MIWaveTile", ())) * (get("NumThreads", 0) // 64) * stores
        if slots > 0:
            yield _OutputTilesAtMost(get("MacroTile0", 1), get("MacroTile1", 1), _SYNCHRONIZER_SLOTS // slots)

    def _mapping(self) -> Iterator[Predicate]:
        chiplets, group = self.fields.get("WorkGroupMappingXCC", 1), self.fields.get("WorkGroupMappingXCCGroup", -1)
        if not self.problem_type.is_lite or chiplets <= 1:  # -1 leaves it to the runtime
            return
        if chiplets.bit_count() != 1 or (group != -1 and group % chiplets):
            yield predicates.Never()
        elif group == -1:
            yield Field("cu_count", "multiple of", chiplets, "WorkGroupMappingXCC")


def _fits_buffer(leading: str, lines: int, shift: int, dtype: str, source: str) -> Predicate:
    """(leading * lines + shift) * bytes < 2^32, as a limit on the leading dimension."""
    if lines <= 0:
        return predicates.Always()
    return Field(leading, "<=", ((_BUFFER_BITS - 1) // bits(dtype) - shift) // lines, source)
