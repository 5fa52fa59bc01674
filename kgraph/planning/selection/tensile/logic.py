"""A logic file's document, in either form and dialect, checked and cut down to what selection reads."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from kgraph.errors import FormatError
from kgraph.planning.selection.query import processor_name
from kgraph.planning.selection.searches import Distance
from kgraph.planning.selection.tensile.fields import (
    FLAG,
    INTEGER,
    LIST,
    MAPPING,
    NUMBER,
    POSITIVE,
    TEXT,
    Shape,
    UnsupportedLogic,
    ints,
    is_int,
    solution_fields,
)
from kgraph.planning.selection.tensile.problem_type import CAPABILITIES, LITE_TYPES, METRICS, TENSILE_TYPES, ProblemType

FREE_SIZE = "freesize"
_DISTANCES = ("Euclidean", "Manhattan", "Ratio", "JSD", "Random", "Equality", "GridBased", "Range", "FreeSize")
_LETTERS = "ijklmnopqrstuvwxyz"
_INDICES = Shape(ints(0, len(_LETTERS)), "a list of size indices")


class Logic(NamedTuple):
    """All JSON data, so that it can be cached."""

    problem_type: dict[str, Any]  # the fields of a ProblemType
    metric: str
    distance: str  # a Distance, or FREE_SIZE
    solutions: list[dict[str, Any]]
    sizes: list[list[int]]  # the table by columns, which loads faster: one for each size, and these two
    positions: list[int]
    speeds: list[float]


def digest(document: Any) -> Logic:
    form = _as_dict_form(document)
    kind = TEXT.checked(form.get("LibraryType"), "LibraryType")
    is_lite = kind != "Matching"
    if is_lite:
        table, default = form.get("ExactLogic"), form.get("DefaultSolution")
    else:
        library = MAPPING.checked(form.get("Library"), "Library")
        table, default, kind = library.get("table"), None, library.get("distance") or "Euclidean"
    metric = TEXT.checked(form.get("PerfMetric") or "DeviceEfficiency", "the metric")
    for what, name, known in (("library kind", kind, _DISTANCES), ("metric", metric, tuple(METRICS))):
        if name not in known:
            raise UnsupportedLogic(f"the {what} {reprlib.repr(name)} is not supported, only {', '.join(known)}")
    distance = kind.lower()
    if distance == Distance.GRID_BASED and (not is_lite or default is not None):
        distance = Distance.GRID_BASED_BATCHED if is_lite else Distance.GRID_BASED_TENSILE
    problem_type = _problem_type(form, is_lite)
    default = MAPPING.checked(default or {}, "the default solution")
    listed = LIST.checked(form.get("Solutions"), "the solutions")
    places = ((f"solution {number}", fields) for number, fields in enumerate(listed))
    solutions = [solution_fields(default | MAPPING.checked(fields, place), place) for place, fields in places]
    rows = [] if distance == FREE_SIZE else LIST.checked(table or [], "the table")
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
    fields, names = MAPPING.checked(form["ProblemType"], "the problem type"), LITE_TYPES if is_lite else TENSILE_TYPES
    code = Shape(lambda value: is_int(value, 0) and value < len(names), f"a type code below {len(names)}")

    def get(key: str, shape: Shape = FLAG, default: Any = False) -> Any:
        return shape.checked(fields.get(key, default), f"the problem type's {key}")

    data = get("DataType", code, None)
    out = get("DestDataType", code, data)
    high_precision, compute = bool(get("HighPrecisionAccumulate")), names[get("ComputeDataType", code, out)]
    a = get("IndexAssignmentsA", _INDICES, [3, 0, 2] if get("TransposeA") else [0, 3, 2])
    b = get("IndexAssignmentsB", _INDICES, [1, 3, 2] if get("TransposeB") else [3, 1, 2])
    free = _LETTERS[: get("NumIndicesC", POSITIVE, 3)]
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
        "sparse_a": get("Sparse", INTEGER, 0) == 1,
        "sparse_b": get("Sparse", INTEGER, 0) == 2,
        "fp16_alt_impl": form.get("Fp16AltImpl"),
        "fp16_alt_impl_round": form.get("Fp16AltImplRound"),
    }
    processor = processor_name(TEXT.checked(form["ArchitectureName"], "the architecture"))
    cu_count, is_apu = form.get("CUCount"), form.get("IsAPU")
    return ProblemType(
        is_lite=is_lite,
        processor=None if processor == "fallback" else processor,
        cu_count=None if cu_count is None else POSITIVE.checked(cu_count, "CUCount"),
        is_apu=None if is_apu is None else bool(FLAG.checked(is_apu, "IsAPU")),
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


def _row(row: Any, place: str, solutions: int, is_range: bool) -> tuple[list[int], int, float]:
    match row:
        case [list(sizes), [position, speed]]:
            lengths, least = ((8,), -1) if is_range else ((4, 8), 0)
            if len(sizes) not in lengths or not ints(least)(sizes if is_range else sizes[:4]):
                words = " or ".join(map(str, lengths))
                raise FormatError(f"{place}: the sizes must be {words} whole numbers, not {reprlib.repr(sizes)}")
            if not (is_int(position, 0) and position < solutions):
                raise FormatError(f"{place} names solution {reprlib.repr(position)}, but the file has {solutions}")
            return sizes if is_range else sizes[:4], position, _speed(speed, place)
    raise FormatError(f"{place} must be [sizes, [solution, speed]], not {reprlib.repr(row)}")


def _speed(value: Any, place: str) -> float:
    try:
        return NUMBER.checked(float(value), f"{place}: the speed")  # YAML 1.1 takes 1e+06 for text
    except (TypeError, ValueError, OverflowError):
        raise FormatError(f"{place}: the speed must be a number, not {reprlib.repr(value)}") from None
