"""What `kgraph conv` reads."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any

from kgraph.cli.logs import Questions, flag_of, logged_questions, read_log
from kgraph.errors import ArgumentError
from kgraph.planning.conv import Conv, Direction, read_driver_lines
from kgraph.planning.conv.driver_lines import is_driver_command

_NUMBER = "-?[0-9]{1,19}"
_SIZES = "N C H W K Y X (1D: N C W K X; 3D: N C D H W K Z Y X)"


def questions(words: Sequence[str], options: dict[str, Any]) -> Questions[Conv]:
    if len(words) > 1 and all(re.fullmatch(_NUMBER, word) for word in words[:2]):
        return Questions({problem: [] for problem in _from_sizes(words, options)})
    if_none = "found no MIOpenDriver line for a convolution; MIOPEN_ENABLE_LOGGING_CMD=1 makes MIOpen log them"
    return logged_questions(_texts(words), read_driver_lines, options, "convolution", if_none)


def _texts(words: Sequence[str]) -> list[tuple[str, str]]:
    """The words are whole commands and logs, or else the parts of one command that had no quotes."""
    unquoted = " ".join(shlex.quote(word) if " " in word else word for word in words)
    if not any(map(is_driver_command, words)) and is_driver_command(unquoted):
        return [("", unquoted)]
    _refuse_options(words)
    wanted = f"the sizes {_SIZES}, a MIOpenDriver line, or a log"
    return [("", word) if is_driver_command(word) else read_log(word, wanted) for word in words]


def _from_sizes(words: Sequence[str], options: dict[str, Any]) -> list[Conv]:
    _refuse_options(words)
    if len(words) not in (5, 7, 9) or not all(re.fullmatch(_NUMBER, word) for word in words):
        raise ArgumentError(f"the sizes are {_SIZES}, not {' '.join(words)}")
    n, c, *rest = map(int, words)
    rank = len(rest) // 2
    fields = {name: _field(name, value) for name, value in options.items()}
    direction = fields.pop("direction", Direction.FORWARD)
    return [
        Conv(n, c, rest[rank], rest[:rank], rest[rank + 1 :], direction=each, **fields)
        for each in (Direction if direction == "all" else [direction])
    ]


def _field(name: str, value: Any) -> Any:
    parts: list[Any]
    if name == "layout":
        parts = re.split("[,/] ?", value)
    elif name in ("stride", "padding", "dilation", "output_padding"):
        if not re.fullmatch(f"{_NUMBER}((x|, ?){_NUMBER})*", value):
            raise ArgumentError(f"{flag_of(name)} is one number, or one for each axis, such as 2x1; not {value!r}")
        parts = list(map(int, re.findall(_NUMBER, value)))
    else:
        return value
    return parts if len(parts) > 1 else parts[0]


def _refuse_options(words: Sequence[str]) -> None:
    for word in words:
        if re.match("--?[A-Za-z]", word):
            raise ArgumentError(f"no such option: {word}; a MIOpenDriver flag must follow an operation, such as conv")
