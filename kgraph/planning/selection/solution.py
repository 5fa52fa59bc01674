"""A solution, and a table's row that points at one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from kgraph.planning.gemm import Gemm
from kgraph.planning.predicates import And, Predicate, check_predicate
from kgraph.planning.selection.query import Query


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A kernel that a library can choose wherever its predicate holds. Solutions compare by identity.

    `settings` is any JSON data. One from a logic file has that `file`, and its `position` in the file's list.
    """

    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    predicate: Predicate = field(default_factory=And)
    file: str | None = None
    position: int | None = None

    def __post_init__(self) -> None:
        check_predicate(self.predicate)

    def __str__(self) -> str:
        if self.file is None:
            return f"solution {self.name or '(unnamed)'}"
        return f"solution {self.position} of {PurePath(self.file).name}"

    def __repr__(self) -> str:
        return f"<{self}>"


class Row(NamedTuple):
    """A row of a `MatchingTable`: the `sizes` (M, N, batch, K), their `solution`, and its `speed`.

    In a range table, `sizes` has the least and the greatest of each, with -1 for no limit.
    """

    sizes: tuple[int, ...]
    solution: Solution
    speed: float = 0.0

    @classmethod
    def of(cls, problem: Gemm, solution: Solution, speed: float = 0.0) -> Row:
        """The row that matches `problem` exactly."""
        return cls(Query(problem).sizes, solution, speed)

    def __str__(self) -> str:
        return f"{list(self.sizes)} -> {self.solution}, speed {self.speed:g}"
