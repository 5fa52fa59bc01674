"""The path that a search took, and each refusal that it met."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kgraph.planning.predicates import Refusal
from kgraph.planning.selection.solution import Row, Solution


class _Step(NamedTuple):
    depth: int
    text: str
    refusals: tuple[Refusal, ...]


@dataclass(frozen=True)
class Match:
    """The winning `row` of a table, and its `distance` from the problem by that table's `measure`."""

    row: Row
    measure: str
    distance: float
    exact: bool  # its key is the problem's; not every key has the batch in it


class Explanation:
    """A library's `solution`, and the `match` in a table that led to it; either may be None. It prints as the path."""

    def __init__(self) -> None:
        self.solution: Solution | None = None
        self.match: Match | None = None
        self._steps: list[_Step] = []

    @property
    def refusals(self) -> list[Refusal]:
        """Each condition that failed on the way, with its `field` and `reason`."""
        return [refusal for step in self._steps for refusal in step.refusals]

    def __repr__(self) -> str:
        return f"<Explanation of {self.solution or 'no solution'}>"

    def __str__(self) -> str:
        lines = []
        for depth, text, refusals in self._steps:
            lines += ["  " * depth + text, *(f"{'  ' * depth}  x {refusal}" for refusal in refusals)]
        return "\n".join([*lines, f"answer: {self.solution or 'none'}"])

    def _repr_html_(self) -> str:
        from kgraph.viz.displays import text_html

        return text_html(self)


class Trace(NamedTuple):
    """Where a library notes its steps."""

    explanation: Explanation
    depth: int = 0

    def note(self, text: str, refusals: Iterable[Refusal] = ()) -> Trace:
        """Gives the trace for the steps under this one."""
        self.explanation._steps.append(_Step(self.depth, text, tuple(refusals)))
        return Trace(self.explanation, self.depth + 1)
