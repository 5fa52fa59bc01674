"""What the commands that answer a log's problems share."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kgraph.errors import ArgumentError
from kgraph.files import decode_text, read_text

ProblemT = TypeVar("ProblemT")
_PLACES_SHOWN = 3


@dataclass
class Questions(Generic[ProblemT]):
    problems: dict[ProblemT, list[str]] = field(default_factory=dict)  # each with the lines that ask for it
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, place: str, problems: Iterable[ProblemT], error: str | None) -> None:
        for problem in problems:
            self.problems.setdefault(problem, []).append(place)
        if error:
            self.errors.append(f"{place}: {error}")

    def print_remarks(self) -> None:
        for kind, remarks in (("note", self.notes), ("error", self.errors)):
            for remark in remarks:
                print(f"{kind}: {remark}", file=sys.stderr)


def read_log(path: str, wanted: str) -> tuple[str, str]:
    """What to put before a line's number, and the text. `wanted` says what the command takes."""
    if path == "-":
        return "", decode_text(sys.stdin.buffer, "standard input")
    try:
        return f"{path}, ", read_text(path)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; expected {wanted}") from None


def first_places(places: Sequence[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return "; ".join(places[:_PLACES_SHOWN]) + f" and {hidden} more" * (hidden > 0)
