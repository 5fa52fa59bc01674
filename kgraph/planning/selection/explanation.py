"""The path that a search took, and each refusal that it met."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kgraph.planning.predicates import Refusal
from kgraph.planning.selection.solution import Row, Solution


class Step(NamedTuple):
    depth: int
    text: str
    refusals: tuple[Refusal, ...] = ()


class Match(NamedTuple):
    """The winning row of a table, and how far it is from the problem by that table's `measure`."""

    row: Row
    measure: str
    distance: float
    exact: bool  # its key is the problem's; not every key has the batch in it


@dataclass
class Explanation:
    solution: Solution | None = None
    match: Match | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for step in self.steps for refusal in step.refusals]

    def __str__(self) -> str:
        lines = []
        for depth, text, refusals in self.steps:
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
        self.explanation.steps.append(Step(self.depth, text, tuple(refusals)))
        return Trace(self.explanation, self.depth + 1)
