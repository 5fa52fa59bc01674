"""A logic file's document, in either form and dialect, checked and cut down to what selection reads."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kgraph.errors import FormatError
from kgraph.planning.selection.query import processor_name
from kgraph.planning.selection.searches import Distance
from kgraph.planning.selection.tensile.problem_type import CAPABILITIES, LITE_TYPES, METRICS, TENSILE_TYPES, ProblemType
from kgraph.planning.selection.tensile.rules import ELEMENT_MULTIPLES, SIZE_RELATIONS, STRIDES

FREE_SIZE = "freesize"
_DISTANCES = ("Euclidean", "Manhattan", "Ratio", "JSD", "Random", "Equality", "GridBased", "Range", "FreeSize")
_LETTERS = "ijklmnopqrstuvwxyz"


class UnsupportedLogic(FormatError):
    """A well-formed file of a kind that chooses in a way that kgraph does not model."""


class Logic(NamedTuple):
    """All JSON data, so that it can be cached."""

    problem_type: dict[str, Any]  # the fields of a ProblemType
    metric: str
    distance: str  # a Distance, or FREE_SIZE
    solutions: list[dict[str, Any]]
    sizes: list[list[int]]  # the table by columns, which loads faster: one for each size, and these two
    positions: list[int]
    speeds: list[float]


class Shape(NamedTuple):
    """What a value must look like."""

    test: Callable[[Any], Any]
    words: str

    def checked(self, value: Any, place: str) -> Any:
        if not self.test(value):
            raise FormatError(f"{place} must be {self.words}, not {reprlib.repr(value)}")
        return value


def _is_int(value: Any, least: int = -1) -> bool:
    return isinstance(value, int) and least <= value < 2**64


def _ints(least: int, below: int = 2**64) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(_is_int(item, least) and item < below for item in value)


def _index_map(indices: int, least: int) -> Shape:
    def test(value: Any) -> bool:
        return isinstance(value, dict) and all(
            str(index) in "0123"[:indices] and len(str(index)) == 1 and (limit == -1 or _is_int(limit, least))
            for index, limit in value.items()
        )

    return Shape(test, f"a mapping from an index below {indices} to an integer of at least {least}")


_MAPPING = Shape(lambda value: isinstance(value, dict), "a mapping")
_LIST = Shape(lambda value: isinstance(value, list), "a list")
_TEXT = Shape(lambda value: isinstance(value, str), "a name")
_FLAG = Shape(lambda value: value in (0, 1), "true or false")
_INTEGER = Shape(_is_int, "an integer of at least -1")
_POSITIVE = Shape(lambda value: _is_int(value, 1), "a positive integer")
_NUMBER = Shape(lambda value: _is_int(value) or (isinstance(value, float) and math.isfinite(value)), "a number")
_INTEGERS = Shape(_ints(-1), "a list of integers")
_INDICES = Shape(_ints(0, len(_LETTERS)), "a list of size indices")
# These never affect selection. They are kept to say how a solution differs from the nearest kernel of kgraph's.
_TUNING = (
    *("1LDSBuffer", "PrefetchGlobalRead", "PrefetchLocalRead", "ScheduleIterAlg", "StaggerU", "TransposeLDS"),
    *("VectorWidth", "StoreVectorWidth", "StoreRemapVectorWidth", "SourceSwap", "PersistentKernel", "NonTemporalD"),
    *(f"{name}{x}" for name in ("DirectToLds", "DirectToVgpr", "LdsPad", "NonTemporal", "VectorWidth") for x in "AB"),
)
_SOLUTION_FIELDS = {
    **dict.fromkeys(_TUNING, Shape(lambda value: isinstance(value, int), "an integer")),
    **dict.fromkeys(("SolutionNameMin", "CustomKernelName", "GlobalSplitUAlgorithm"), _TEXT),
    **dict.fromkeys(("MacroTile0", "MacroTile1"), _POSITIVE),
    **dict.fromkeys(("DepthU", "GlobalSplitU", "LocalSplitU", "StreamK", "MinKForGSU", "NumThreads"), _INTEGER),
    **dict.fromkeys((f"Global{verb}VectorWidth{x}" for verb in ("Load", "Read") for x in "AB"), _INTEGER),
    **dict.fromkeys(("NumElementsPerThread", "NumElementsPerBatchStore", "_WorkspaceSizePerElemC"), _INTEGER),
    **dict.fromkeys(("WorkGroupMappingXCC", "WorkGroupMappingXCCGroup", *ELEMENT_MULTIPLES), _INTEGER),
    **dict.fromkeys(("WorkGroup", "ThreadTile", "MatrixInstruction", "MIWaveTile", "MIWaveGroup"), _INTEGERS),
    **dict.fromkeys(("BufferLoad", "BufferStore", "StreamKAtomic", "AssertCEqualsD"), _FLAG),
    **dict.fromkeys(("AssertAlphaValue", "AssertBetaValue", "AssertAIGreaterThanEqual"), _NUMBER),
    **dict.fromkeys(SIZE_RELATIONS, _index_map(4, 0)),
    **dict.fromkeys(STRIDES, _index_map(3, 0)),
    "AssertSizeMultiple": _index_map(4, 1),
    "AssertAILessThanEqual": _NUMBER,
    "WorkGroupMapping": Shape(lambda value: _is_int(value, -(2**32)), "an integer"),
    "_GlobalAccumulation": Shape(lambda value: value is None or isinstance(value, str | bool), "a name or null"),
}
# Most solutions spell out most of these, which would only slow the cache.
_NO_CONDITION: dict[str, tuple[Any, ...]] = {
    **{key: ({}, False, -1) for key in _SOLUTION_FIELDS if key.startswith("Assert")},
    **dict.fromkeys(("AssertAlphaValue", "AssertBetaValue", "StreamK", "StreamKAtomic"), (False,)),
    **dict.fromkeys(_TUNING, (0, -1)),
    **dict.fromkeys(STRIDES, ({}, {"0": 1})),
    **dict.fromkeys((*ELEMENT_MULTIPLES, "BufferLoad", "BufferStore"), (1,)),
}


def digest(document: Any) -> Logic:
    form = _as_dict_form(document)
    kind = _TEXT.checked(form.get("LibraryType"), "LibraryType")
    is_lite = kind != "Matching"
    if is_lite:
        table, default = form.get("ExactLogic"), form.get("DefaultSolution")
    else:
        library = _MAPPING.checked(form.get("Library"), "Library")
        table, default, kind = library.get("table"), None, library.get("distance") or "Euclidean"
    metric = _TEXT.checked(form.get("PerfMetric") or "DeviceEfficiency", "the metric")
    for what, name, known in (("library kind", kind, _DISTANCES), ("metric", metric, tuple(METRICS))):
        if name not in known:
            raise UnsupportedLogic(f"the {what} {reprlib.repr(name)} is not supported, only {', '.join(known)}")
    distance = kind.lower()
    if distance == Distance.GRID_BASED and (not is_lite or default is not None):
        distance = Distance.GRID_BASED_NEWER if is_lite else Distance.GRID_BASED_TENSILE
    problem_type = _problem_type(form, is_lite)
    default = _MAPPING.checked(default or {}, "the default solution")
    listed = _LIST.checked(form.get("Solutions"), "the solutions")
    places = ((f"solution {number}", fields) for number, fields in enumerate(listed))
    solutions = [solution_fields(default | _MAPPING.checked(fields, place), place) for place, fields in places]
    rows = [] if distance == FREE_SIZE else _LIST.checked(table or [], "the table")
    checked = [_row(row, f"table row {n}", len(solutions), distance == Distance.RANGE) for n, row in enumerate(rows)]
    sizes = list(map(list, zip(*(row[0] for row in checked), strict=True)))
    positions, speeds = [row[1] for row in checked], [row[2] for row in checked]
    return Logic(vars(problem_type), metric, str(distance), solutions, sizes, positions, speeds)


def _as_dict_form(document: Any) -> dict[str, Any]:
    if isinstance(document, dict):
        if missing := [key for key in ("ArchitectureName", "ProblemType", "Solutions") if key not in document]:
            raise FormatError(f"not a library-logic file: it has no {', '.join(missing)}")
        return document
    if not isinstance(document, list) or len(document) < 9:
        found = f"a list of {len(document)}" if isinstance(document, list) else reprlib.repr(document)
        raise FormatError(f"not a library-logic file: expected a mapping or a list of 9 items or more, not {found}")
    item = dict(enumerate(document)).get
    hardware = document[2] if isinstance(document[2], dict) else {"Architecture": document[2]}
    form = hardware | {"ArchitectureName": hardware.get("Architecture"), "PerfMetric": item(10)}
    form |= {"ProblemType": item(4), "Solutions": item(5)}
    if isinstance(item(11), str) and item(11) != "Fp16AltImpl":
        return form | {"LibraryType": item(11), "ExactLogic": item(7), "DefaultSolution": item(12)}
    form |= {"Fp16AltImpl": item(11), "Fp16AltImplRound": item(13)}
    return form | {"LibraryType": "Matching", "Library": {"table": item(7), "distance": item(12)}}


def _problem_type(form: Mapping[str, Any], is_lite: bool) -> ProblemType:
    fields, names = _MAPPING.checked(form["ProblemType"], "the problem type"), LITE_TYPES if is_lite else TENSILE_TYPES
    code = Shape(lambda value: _is_int(value, 0) and value < len(names), f"a type code below {len(names)}")

    def get(key: str, shape: Shape = _FLAG, default: Any = False) -> Any:
        return shape.checked(fields.get(key, default), f"the problem type's {key}")

    data = get("DataType", code, None)
    out = get("DestDataType", code, data)
    high_precision, compute = bool(get("HighPrecisionAccumulate")), names[get("ComputeDataType", code, out)]
    a = get("IndexAssignmentsA", _INDICES, [3, 0, 2] if get("TransposeA") else [0, 3, 2])
    b = get("IndexAssignmentsB", _INDICES, [1, 3, 2] if get("TransposeB") else [3, 1, 2])
    free = _LETTERS[: get("NumIndicesC", _POSITIVE, 3)]
    summed = "".join(_LETTERS[index] for index in sorted(set(a + b)) if index >= len(free))

    def spelled(operand: str, indices: list[int]) -> str:
        mirrored = get(f"MirrorDims{operand}", _INDICES, [])
        letters = "".join(_LETTERS[i].upper() if i in mirrored else _LETTERS[i] for i in indices)
        return operand + letters + "C" * get(f"ComplexConjugate{operand}")

    modes = {
        "xf32": names[get("F32XdlMathOp", code, 0)] == "xf32",
        "pointer_batched": not get("StridedBatched", default=True),
        "grouped": get("GroupedGemm"),
        "gradient": get("Gradient"),
        "auxiliary_output": get("UseE"),
        "sparse_a": get("Sparse", _INTEGER, 0) == 1,
        "sparse_b": get("Sparse", _INTEGER, 0) == 2,
        "fp16_alt_impl": form.get("Fp16AltImpl"),
        "fp16_alt_impl_round": form.get("Fp16AltImplRound"),
    }
    processor = processor_name(_TEXT.checked(form["ArchitectureName"], "the architecture"))
    cu_count, is_apu = form.get("CUCount"), form.get("IsAPU")
    return ProblemType(
        is_lite=is_lite,
        processor=None if processor == "fallback" else processor,
        cu_count=None if cu_count is None else _POSITIVE.checked(cu_count, "CUCount"),
        is_apu=None if is_apu is None else bool(_FLAG.checked(is_apu, "IsAPU")),
        operation=f"Contraction_{summed}_{spelled('A', a)}_{spelled('B', b)}_C{free}_D{free}",
        trans_a=a[:1] != [0],
        trans_b=b[:1] == [1],
        a_type=names[get("DataTypeA", code, data)].split("/")[0],
        b_type=names[get("DataTypeB", code, data)].split("/")[-1],
        out_type=names[out].split("/")[0],
        compute_type="f32" if high_precision and compute in ("f16", "bf16") else compute,
        high_precision_accumulate=high_precision,
        modes=tuple(mode for mode, present in modes.items() if present),
        capabilities=tuple(key for key in CAPABILITIES if fields.get(key, key == "UseBeta")),
    )


def solution_fields(solution: Mapping[Any, Any], place: str) -> dict[str, Any]:
    """The fields that name a solution, shape its work or limit where it runs."""
    fields = {}
    for key, value in solution.items():
        if shape := _SOLUTION_FIELDS.get(key):
            if value is None and key != "_GlobalAccumulation":  # there, null is not the same as absent
                continue
            shape.checked(value, f"{place}: {key}")
            if isinstance(value, dict):
                value = {str(index): limit for index, limit in value.items() if limit != -1}
            if key not in _NO_CONDITION or value not in _NO_CONDITION[key]:
                fields[key] = value
        elif str(key).startswith("Assert") and key != "AssertMinApproxSize":
            raise UnsupportedLogic(f"{place}: the condition {key} is not supported")
    return fields


def _row(row: Any, place: str, solutions: int, is_range: bool) -> tuple[list[int], int, float]:
    match row:
        case [list(sizes), [position, speed]]:
            lengths, least = ((8,), -1) if is_range else ((4, 8), 0)
            if len(sizes) not in lengths or not _ints(least)(sizes if is_range else sizes[:4]):
                words = " or ".join(map(str, lengths))
                raise FormatError(f"{place}: the sizes must be {words} whole numbers, not {reprlib.repr(sizes)}")
            if not (_is_int(position, 0) and position < solutions):
                raise FormatError(f"{place} names solution {reprlib.repr(position)}, but the file has {solutions}")
            return sizes if is_range else sizes[:4], position, _speed(speed, place)
    raise FormatError(f"{place} must be [sizes, [solution, speed]], not {reprlib.repr(row)}")


def _speed(value: Any, place: str) -> float:
    try:
        return _NUMBER.checked(float(value), f"{place}: the speed")  # YAML 1.1 takes 1e+06 for text
    except (TypeError, ValueError, OverflowError):
        raise FormatError(f"{place}: the speed must be a number, not {reprlib.repr(value)}") from None
