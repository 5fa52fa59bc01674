"""The one predicate language under GEMM, convolution and attention. A predicate that fails says why."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Refusal(NamedTuple):
    field: str
    reason: str

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class Predicate:
    """Call it for a bool, or ask for its `refusals`. Combine predicates with &."""

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        """Each reason why it does not hold of `subject`; none if it does."""
        raise NotImplementedError

    def __call__(self, subject: Any) -> bool:
        return next(self.refusals(subject), None) is None

    def __and__(self, other: Predicate) -> Predicate:
        return And((self, other))


@dataclass(frozen=True)
class And(Predicate):
    """With no parts, it always holds."""

    parts: tuple[Predicate, ...] = ()

    def refusals(self, subject: Any) -> Iterator[Refusal]:
        for part in self.parts:
            yield from part.refusals(subject)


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
