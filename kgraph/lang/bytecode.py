"""What a running function's bytecode says. Unlike its source, that is there in a shell and under `exec` too."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_WITHOUT_EFFECT = ("NOP", "NOT_TAKEN", "POP_TOP", "POP_EXCEPT", "POP_ITER", "EXTENDED_ARG")


class Program:
    """A code object's instructions. A place in it is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._steps = code, list(dis.get_instructions(code))
        self._numbers = {step.offset: number for number, step in enumerate(self._steps)}
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def _at(self, place: int) -> int:
        while place not in self._numbers:  # it may point into an instruction's cache
            place -= 2
        return self._numbers[place]

    def _target(self, number: int) -> int | None:
        step = self._steps[number]
        return self._numbers[step.argval] if step.opcode in dis.hasjrel else None

    def _handler(self, number: int) -> int | None:
        offset = self._steps[number].offset
        return next((self._numbers[each.target] for each in self._handlers if each.start <= offset < each.end), None)

    def is_iterating(self, place: int) -> bool:
        """Whether it is in a `for` or a `yield from`, and not in a call such as `list` or `next`."""
        return self._steps[self._at(place)].opname in ("FOR_ITER", "SEND")

    def assigned_after(self, place: int) -> str | None:
        """The variable that takes the result of the call at this place, if one does."""
        after = next(step for step in self._steps[self._at(place) + 1 :] if step.opname not in ("CALL", "EXTENDED_ARG"))
        verb, name = next(_uses(after), (None, None))
        return name if verb == "STORE" else None

    def live_after(self, place: int) -> frozenset[str]:
        """The variables that may yet be read before they are next assigned."""
        return self._live[self._at(place)].union(self._code.co_freevars)

    @cached_property
    def _live(self) -> list[frozenset[str]]:
        count = len(self._steps)
        following = [
            [number + 1] * (step.opname not in _LEAVING + _ALWAYS_JUMPING and number + 1 < count)
            + [other for other in (self._target(number), self._handler(number)) if other is not None]
            for number, step in enumerate(self._steps)
        ]
        uses = [list(_uses(step))[::-1] for step in self._steps]
        before, after, changed = [frozenset[str]()] * count, [frozenset[str]()] * count, True
        while changed:
            changed = False
            for number in reversed(range(count)):
                live = after[number] = frozenset().union(*(before[other] for other in following[number]))
                for verb, name in uses[number]:
                    live = live | {name} if verb == "LOAD" else live - {name}
                changed |= live != before[number]
                before[number] = live
        return after

    def leaves_with_early(self, entry: int, exit: int) -> bool:
        """Whether a `with` that began at `entry` goes elsewhere, from `exit`, than if its body had simply ended."""
        handler = self._handler(self._at(entry) + 1)
        if handler is None or self._steps[handler + 1].opname != "WITH_EXCEPT_START":
            return False
        # A handler whose __exit__ swallows the exception jumps to whatever follows the statement.
        usual = next(target for number in itertools.count(handler) if (target := self._target(number)) is not None)
        for mine, other in zip(self._path(self._at(exit) + 1), self._path(usual), strict=False):
            if mine.offset == other.offset:
                break
            if (mine.opname, mine.argval) != (other.opname, other.argval):  # the compiler copies short endings
                return True
        return False

    def _path(self, number: int) -> Iterator[dis.Instruction]:
        for _ in self._steps:
            step = self._steps[number]
            if step.opname not in _WITHOUT_EFFECT + _ALWAYS_JUMPING:
                yield step
            if step.opname in _LEAVING:
                return
            number = (self._target(number) or 0) if step.opname in _ALWAYS_JUMPING else number + 1

    @cached_property
    def equalities(self) -> list[tuple[int, set[str]]]:
        """The line of each `==` and `!=`, with the variables in its operands."""
        found = []
        for step in self._steps:
            if step.opname == "COMPARE_OP" and step.argval in ("==", "!=") and (whole := _extent(step)):
                extents = ((other, _extent(other)) for other in self._steps)
                inside = (other for other, own in extents if own and whole[0] <= own[0] and own[1] <= whole[1])
                found.append((whole[0][0], {name for other in inside for verb, name in _uses(other, True)}))
        return found

    @cached_property
    def names(self) -> frozenset[str]:
        """The globals and attributes that it mentions, in the functions that it defines too."""
        inner = (program_of(code).names for code in self._code.co_consts if isinstance(code, CodeType))
        return frozenset(self._code.co_names).union(*inner)


@lru_cache(1024)
def program_of(code: CodeType) -> Program:
    return Program(code)


def _uses(step: dis.Instruction, with_globals: bool = False) -> Iterator[tuple[str, str]]:
    """Each LOAD or STORE of a variable, in order. Newer Pythons do two in one instruction."""
    words = step.opname.split("_")
    if {"FAST", "DEREF", "CLOSURE", *["GLOBAL"] * with_globals} & {*words} and "CLEAR" not in words:
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        yield from zip(verbs, step.argval if isinstance(step.argval, tuple) else (step.argval,), strict=False)


def _extent(step: dis.Instruction) -> Any:
    line, last_line, column, last_column = step.positions or (None,) * 4
    return None if column is None else ((line, column), (last_line, last_column))
