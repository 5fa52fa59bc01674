"""What the readers of logged command lines share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def joined_lines(lines: Iterable[str], flag: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, without colours. One goes on if it ends in a backslash, or if the next starts with a flag."""
    start, parts = 1, [""]
    for number, line in enumerate((_COLOUR.sub("", line).strip() for line in lines), 1):
        if not (parts[-1].endswith("\\") or (parts[-1] and flag.fullmatch(line.partition(" ")[0]))):
            yield start, " ".join(part.removesuffix("\\") for part in parts)
            start, parts = number, []
        parts.append(line)
    yield start, " ".join(part.removesuffix("\\") for part in parts)
