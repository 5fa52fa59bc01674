"""What the readers of logged command lines share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

ProblemT = TypeVar("ProblemT")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Command(Generic[ProblemT]):
    """A logged command: its line's `number`, and its `problems` or its `error`. Other operations have neither."""

    number: int
    problems: tuple[ProblemT, ...] = ()
    error: str | None = None
    ignored_flags: tuple[str, ...] = ()


def joined_lines(log: str | Iterable[str], flag: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, without colours or comments. One goes on after a backslash, or if the next starts with a flag."""
    return ((number, line) for number, line in _joined(log, flag) if not line.startswith("#"))


def _joined(log: str | Iterable[str], flag: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    lines, start, parts = log.splitlines() if isinstance(log, str) else log, 1, [""]
    for number, line in enumerate((_COLOUR.sub("", line).removeprefix("\ufeff").strip() for line in lines), 1):
        if not (parts[-1].endswith("\\") or (parts[-1] and flag.fullmatch(line.partition(" ")[0]))):
            yield start, " ".join(part.removesuffix("\\") for part in parts)
            start, parts = number, []
        parts.append(line)
    yield start, " ".join(part.removesuffix("\\") for part in parts)
