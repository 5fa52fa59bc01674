"""What the commands that answer a log's problems share."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from kgraph.errors import ArgumentError
from kgraph.files import decode_text, read_text
from kgraph.planning.logs import Command, ProblemT

Report = dict[str, Any]  # all that is said of one problem, in JSON's types
Rows = Iterator[tuple[str, str]]  # the labels and texts of a printed report, of which the first is its heading
LABEL_WIDTH = 13
_PLACES_SHOWN = 3


@dataclass
class Questions(Generic[ProblemT]):
    problems: dict[ProblemT, list[str]] = field(default_factory=dict)  # each with the lines that ask for it
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def print_reports(
        self, reports: Sequence[Report], rows: Callable[[Report], Rows], as_json: bool, **header: Any
    ) -> None:
        """Notes and errors go to standard error."""
        if as_json:
            print(json.dumps({**header, "reports": reports, "errors": self.errors}, indent=2))
        elif reports:
            print("\n\n".join(_text(report, rows(report)) for report in reports))
        for kind, remarks in (("note", self.notes), ("error", self.errors)):
            for remark in remarks:
                print(f"{kind}: {remark}", file=sys.stderr)


def logged_questions(
    logs: Iterable[tuple[str, str]],
    read: Callable[[str], Iterable[Command[ProblemT]]],
    size_options: Mapping[str, Any],
    operation: str,
    if_none: str,
) -> Questions[ProblemT]:
    """The distinct problems of logs, each given as `read_log` gives it."""
    asked, others, ignored = Questions[ProblemT](), 0, dict[str, None]()
    for origin, text in logs:
        for command in read(text):
            place = f"{origin}line {command.number}"
            for problem in command.problems:
                asked.problems.setdefault(problem, []).append(place)
            if command.error:
                asked.errors.append(f"{place}: {command.error}")
            others += not (command.problems or command.error)
            ignored |= dict.fromkeys(command.ignored_flags)
    if size_options:
        raise ArgumentError(f"{flag_of(next(iter(size_options)))} goes with sizes; a logged line states its own")
    if not (asked.problems or asked.errors):
        raise ArgumentError(if_none)
    if others:
        asked.notes.append(f"passed over {others} command(s) other than {operation}")
    if ignored:
        asked.notes.append(f"ignored flags that kgraph does not know: {', '.join(ignored)}")
    return asked


def read_log(path: str, wanted: str) -> tuple[str, str]:
    """What to put before a line's number, and the text. `wanted` says what the command takes."""
    if path == "-":
        return "", decode_text(sys.stdin.buffer, "standard input")
    try:
        return f"{path}, ", read_text(path)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; expected {wanted}") from None


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def _text(report: Report, rows: Rows) -> str:
    _, heading = next(rows)
    places, hidden = report["lines"], len(report["lines"]) - _PLACES_SHOWN
    asked = [("asked at", "; ".join(places[:_PLACES_SHOWN]) + f" and {hidden} more" * (hidden > 0))] if places else []
    lines = (f"  {label:<{LABEL_WIDTH}}{text}".rstrip() for label, text in (*asked, *rows))
    return "\n".join([heading, *lines])
