"""Selection libraries as JSON. Solutions are listed once and named by position, since they compare by identity."""

from __future__ import annotations

import json
import math
import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

from kgraph.errors import FormatError
from kgraph.io.document import expect, expect_keys, within
from kgraph.io.records import decode_at, decode_record, encode, encode_record
from kgraph.planning import selection
from kgraph.planning.predicates import And, Not, Or, Predicate
from kgraph.planning.selection import Library, Solution
from kgraph.planning.selection.predicates import Field
from kgraph.planning.selection.tensile.fields import solution_fields
from kgraph.planning.selection.tensile.problem_type import ProblemType
from kgraph.planning.selection.tensile.rules import SolutionRules

_LIBRARY_KEYS = {
    "Single": ("solution",),
    "FreeSize": ("solutions",),
    "HardwareRows": ("rows",),
    "ProblemRows": ("rows",),
    "ProblemMap": ("libraries",),
    "MatchingTable": ("distance", "rows"),
    "Master": ("version", "solutions", "library"),
}
_PREDICATE_KEYS = {
    "And": ("parts",),
    "Or": ("parts",),
    "Not": ("part",),
    "Field": ("test", "source"),
    "SolutionRules": ("problem_type", "fields"),
}
_OPTIONAL_KEYS = ("version", "source", "fields")
_ORIGIN = {"file": str | None, "position": int | None}


@dataclass(frozen=True)
class _Row:
    sizes: tuple[int, ...]
    solution: int
    speed: float = 0.0


def encode_library(library: Library) -> dict[str, Any]:
    writer = _Writer()
    with within("library"):
        root = writer.library(library)
    solutions = []
    for number, solution in enumerate(writer.solutions):
        with within(f"solution {number}"):
            solutions.append(writer.solution(solution))
    return {"problem_types": list(map(encode_record, writer.problem_types)), "solutions": solutions, "library": root}


def decode_library(body: dict[str, Any]) -> Library:
    expect_keys(body, ("solutions", "library"), ("problem_types",))
    reader = _Reader(decode_at("problem_types", tuple[ProblemType, ...], body.get("problem_types", [])))
    for number, record in enumerate(expect(list, body["solutions"])):
        with within(f"solution {number}"):
            reader.solutions.append(reader.solution(record))
    with within("library"):
        return reader.library(body["library"])


def _settings(value: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise FormatError(f"the settings are not JSON data: {error}") from None


def _constant(value: Any) -> Any:
    if isinstance(value, bool | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    raise FormatError(f"a field is compared with a finite number, a string or a bool; not {reprlib.repr(value)}")


class _Writer:
    def __init__(self) -> None:
        self.solutions: dict[Solution, int] = {}
        self.problem_types: dict[ProblemType, int] = {}

    def number(self, solution: Solution) -> int:
        return self.solutions.setdefault(solution, len(self.solutions))

    def library(self, node: Library) -> dict[str, Any]:
        record: dict[str, Any]
        match node:
            case _ if type(node) not in [getattr(selection, kind) for kind in _LIBRARY_KEYS]:
                raise FormatError(f"{type(node).__name__} is a kind of library of your own, which cannot be saved")
            case selection.Single():
                record = {"solution": node.solution and self.number(node.solution)}
            case selection.FreeSize():
                record = {"solutions": list(map(self.number, node.solutions))}
            case selection.HardwareRows() | selection.ProblemRows():
                record = {"rows": [{"if": self.predicate(test), "then": self.library(to)} for test, to in node.rows]}
            case selection.ProblemMap():
                record = {"libraries": {key: self.library(child) for key, child in node.libraries.items()}}
            case selection.MatchingTable():
                rows = (_Row(row.sizes, self.number(row.solution), row.speed) for row in node.rows)
                record = {"distance": node.distance.value, "rows": list(map(encode_record, rows))}
            case selection.Master():
                pairs = [[encode(int, index), self.number(solution)] for index, solution in node.solutions.items()]
                record = {
                    "version": encode(str, node.version),
                    "solutions": pairs,
                    "library": self.library(node.library),
                }
        return {"is": type(node).__name__, **record}

    def solution(self, solution: Solution) -> dict[str, Any]:
        record = {"name": encode(str, solution.name), "settings": _settings(solution.settings)}
        record |= {key: encode(hint, getattr(solution, key)) for key, hint in _ORIGIN.items()}
        record["predicate"] = None if solution.predicate == And() else self.predicate(solution.predicate, solution)
        return {key: value for key, value in record.items() if value not in (None, {})}

    def predicate(self, test: Predicate, owner: Solution | None = None) -> dict[str, Any]:
        record: dict[str, Any]
        if type(test) is And or type(test) is Or:
            record = {"parts": [self.predicate(part, owner) for part in test.parts]}
        elif type(test) is Not:
            record = {"part": self.predicate(test.part, owner)}
        elif type(test) is Field:
            record = {"test": [test.field, test.relation, _constant(test.value)]}
            record |= {"source": encode(str, test.source)} if test.source else {}
        elif type(test) is SolutionRules:
            record = {"problem_type": self.problem_types.setdefault(test.problem_type, len(self.problem_types))}
            record |= {} if owner and owner.settings == test.fields else {"fields": _settings(test.fields)}
        else:
            raise FormatError(f"a {type(test).__name__} cannot be saved; build the predicate of selection.predicates")
        return {"is": type(test).__name__, **record}


class _Reader:
    def __init__(self, problem_types: tuple[ProblemType, ...]) -> None:
        self.problem_types = problem_types
        self.solutions: list[Solution] = []

    def numbered(self, number: Any) -> Solution:
        return _item(self.solutions, number, "solution")

    def library(self, value: Any) -> Library:
        kind, record = _kind(value, _LIBRARY_KEYS)
        match kind:
            case "Single":
                return selection.Single(None if record["solution"] is None else self.numbered(record["solution"]))
            case "FreeSize":
                return selection.FreeSize(map(self.numbered, expect(list, record["solutions"])))
            case "HardwareRows" | "ProblemRows":
                return getattr(selection, kind)(self.branch(*row) for row in enumerate(expect(list, record["rows"])))
            case "ProblemMap":
                children = expect(dict, record["libraries"])
                return selection.ProblemMap({key: self.child(key, child) for key, child in children.items()})
            case "MatchingTable":
                rows = [self.row(*row) for row in enumerate(expect(list, record["rows"]))]
                return selection.MatchingTable(rows, decode_at("distance", str, record["distance"]))
        pairs = decode_at("solutions", tuple[tuple[int, int], ...], record["solutions"])
        solutions = {index: self.numbered(number) for index, number in pairs}
        version = decode_at("version", str | None, record.get("version"))
        return selection.Master(solutions, self.child("library", record["library"]), version)

    def child(self, place: str, value: Any) -> Library:
        with within(place):
            return self.library(value)

    def branch(self, number: int, value: Any) -> tuple[Predicate, Library]:
        with within(f"row {number}"):
            return self.predicate(expect_keys(value, ("if", "then"))["if"], {}), self.library(value["then"])

    def row(self, number: int, value: Any) -> selection.Row:
        with within(f"row {number}"):
            row = decode_record(_Row, value)
            return selection.Row(row.sizes, self.numbered(row.solution), row.speed)

    def solution(self, value: Any) -> Solution:
        record = expect_keys(value, (), ("name", "settings", "predicate", *_ORIGIN))
        settings = expect(dict, record.get("settings", {}))
        predicate = self.predicate(record["predicate"], settings) if "predicate" in record else And()
        origin = (decode_at(key, hint, record.get(key)) for key, hint in _ORIGIN.items())
        return Solution(decode_at("name", str, record.get("name", "")), settings, predicate, *origin)

    def predicate(self, value: Any, settings: dict[str, Any]) -> Predicate:
        kind, record = _kind(value, _PREDICATE_KEYS)
        match kind, record:
            case "And" | "Or", _:
                parts = tuple(self.predicate(part, settings) for part in expect(list, record["parts"]))
                return And(parts) if kind == "And" else Or(parts)
            case "Not", _:
                return Not(self.predicate(record["part"], settings))
            case "Field", {"test": [str(field), str(relation), constant]}:
                return Field(field, relation, _constant(constant), expect(str, record.get("source", "")))
            case "Field", _:
                raise FormatError(f"a test is [field, relation, value], not {reprlib.repr(record['test'])}")
        fields = solution_fields(expect(dict, record.get("fields", settings)), "its rules")
        return SolutionRules(_item(self.problem_types, record["problem_type"], "problem type"), fields)


def _kind(value: Any, kinds: dict[str, tuple[str, ...]]) -> tuple[str, dict[str, Any]]:
    record = dict(expect(dict, value))
    kind = decode_at("is", str, record.pop("is", None))
    if kind not in kinds:
        raise FormatError(f'"is" must be one of {", ".join(kinds)}; not {reprlib.repr(kind)}')
    optional = [key for key in kinds[kind] if key in _OPTIONAL_KEYS]
    return kind, expect_keys(record, [key for key in kinds[kind] if key not in optional], optional)


def _item(items: Any, number: Any, what: str) -> Any:
    if not 0 <= expect(int, number) < len(items):
        raise FormatError(f"there is no {what} {number}; the file lists {len(items)}")
    return items[number]
