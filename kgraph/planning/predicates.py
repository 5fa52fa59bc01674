"""The one predicate language under GEMM, convolution and attention. A predicate that fails says why."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgraph.errors import ArgumentError

_RELATIONS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "==": (operator.eq, ""),
    "<": (operator.lt, "less than "),
    "<=": (operator.le, "at most "),
    ">": (operator.gt, "more than "),
    ">=": (operator.ge, "at least "),
    "multiple of": (lambda value, step: value % step == 0, "a multiple of "),
}


class Refusal(NamedTuple):
    """Why a predicate does not hold: the `field` at fault, and the `reason`."""

    field: str
    reason: str

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class Predicate:
    """A condition. Call it for a bool, or ask for its `refusals`. Predicates combine with &, | and ~."""

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        """Each reason why it does not hold of `subject`; none if it does."""
        raise NotImplementedError

    def __call__(self, subject: Any) -> bool:
        return next(self.refusals(subject), None) is None

    def __and__(self, other: Predicate) -> Predicate:
        return And((self, other))

    def __or__(self, other: Predicate) -> Predicate:
        return Or((self, other))

    def __invert__(self) -> Predicate:
        return Not(self)


def check_predicate(value: object) -> None:
    if not isinstance(value, Predicate):
        raise ArgumentError(f"expected a predicate, such as one of selection.predicates; not {value!r}")


@dataclass(frozen=True)
class _Junction(Predicate):
    parts: tuple[Predicate, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Iterable):
            raise ArgumentError(f"{type(self).__name__} takes a list of predicates, not {self.parts!r}")
        vars(self).update(parts=tuple(self.parts))
        for part in self.parts:
            check_predicate(part)

    def _joined(self, word: str) -> str:
        mixed = [isinstance(p, _Junction) and type(p) is not type(self) and len(p.parts) > 1 for p in self.parts]
        return word.join(f"({part})" if nested else str(part) for part, nested in zip(self.parts, mixed, strict=True))


class And(_Junction):
    """Every predicate in `parts` holds, as `a & b` says of two. With none, it always holds."""

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        for part in self.parts:
            yield from part.refusals(subject)

    def __str__(self) -> str:
        return self._joined(" and ") or "always"


class Or(_Junction):
    """Some predicate in `parts` holds, as `a | b` says of two. With none, it never holds."""

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        if not self.parts:
            yield Refusal("never", "holds of nothing")
        elif not any(part(subject) for part in self.parts):
            for part in self.parts:
                yield from part.refusals(subject)

    def __str__(self) -> str:
        return self._joined(" or ") or "never"


@dataclass(frozen=True)
class Not(Predicate):
    """The predicate `part` does not hold, as `~part` says."""

    part: Predicate

    def __post_init__(self) -> None:
        check_predicate(self.part)

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        if self.part(subject):
            yield Refusal(str(self.part), "holds, but must not")

    def __str__(self) -> str:
        return f"not ({self.part})"


@dataclass(frozen=True)
class Compare(Predicate):
    """One field of the subject against a constant. Unlike a Rule it is plain data, and so can be saved.

    `source` says who asks for it, and is quoted in a refusal.
    """

    field: str
    relation: str
    value: bool | int | float | str
    source: str = ""

    def __post_init__(self) -> None:
        if self.relation not in _RELATIONS:
            raise ArgumentError(f"unknown relation {self.relation!r}; choose from {', '.join(_RELATIONS)}")
        if self.relation == "multiple of" and not self.value:
            raise ArgumentError(f"{self.field} cannot be a multiple of 0")

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        test, words = _RELATIONS[self.relation]
        try:
            actual = getattr(subject, self.field)
            holds = test(actual, self.value)
        except (AttributeError, TypeError) as error:
            raise ArgumentError(f"cannot test {self}: {error}") from None
        if holds not in (True,):
            source = f" ({self.source})" if self.source else ""
            yield Refusal(self.field, f"is {actual}, but must be {words}{self.value}{source}")

    def __str__(self) -> str:
        if isinstance(self.value, bool) and self.relation == "==":
            return self.field if self.value else f"not {self.field}"
        return f"{self.field} {self.relation} {self.value}"


@dataclass(frozen=True)
class Rule(Predicate):
    """`test` must hold of one field of the subject. `wanted` says in words what would pass.

    Where the field is a sympy expression, the rule holds only if sympy can tell that it does for every value.
    """

    field: str
    test: Callable[[Any], Any]
    wanted: str

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        value = getattr(subject, self.field)
        if self.test(value) not in (True,):  # an undecided sympy relation is neither true nor false
            yield Refusal(self.field, f"is {value}, but must be {self.wanted}")


@dataclass(frozen=True)
class Custom(Predicate):
    """A user's function of the whole subject."""

    function: Callable[[Any], bool]

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        if not self.function(subject):
            yield Refusal("supports", "the kernel's own function says no")
