"""The kinds of library, apart from matching tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, ClassVar

from kgraph.errors import ArgumentError
from kgraph.planning.conv.problem import Conv
from kgraph.planning.gemm import Gemm
from kgraph.planning.predicates import Predicate, check_predicate
from kgraph.planning.selection.explanation import Explanation, Trace
from kgraph.planning.selection.query import Hardware, Query
from kgraph.planning.selection.solution import Solution

if TYPE_CHECKING:
    import pydot

    from kgraph.viz.picture import Diagram


class Library:
    """A tree that answers a problem and a hardware with a solution, or with None. It is the base of every kind."""

    def find_best(self, problem: Gemm | Conv, hardware: Hardware | None = None) -> Solution | None:
        """The solution that would run the problem, or None."""
        return self._best(Query(problem, hardware), None)

    def find_all(self, problem: Gemm | Conv, hardware: Hardware | None = None) -> list[Solution]:
        """Every solution that could run the problem, once each."""
        query = Query(problem, hardware)
        return [solution for solution in dict.fromkeys(self._listed(query)) if solution.predicate(query)]

    def explain(self, problem: Gemm | Conv, hardware: Hardware | None = None) -> Explanation:
        """The answer of `find_best`, with the path to it and each refusal on the way."""
        query, explanation = Query(problem, hardware), Explanation()
        if query.transposed:
            Trace(explanation).note(f"the output is row-major, so this is the transposed product: {list(query.sizes)}")
        explanation.solution = self._best(query, Trace(explanation))
        return explanation

    def branches(self) -> list[tuple[str, Library]]:
        """The libraries under this one, each with the condition that leads to it."""
        return []

    def summary(self) -> list[str]:
        """The lines that show this node: a heading, and for a leaf a few on what it holds."""
        return [type(self).__name__]

    def _best(self, query: Query, trace: Trace | None) -> Solution | None:
        raise NotImplementedError

    def _listed(self, query: Query | None) -> Iterable[Solution]:
        """The solutions under the branches that admit the query, or under all."""
        raise NotImplementedError

    def _outline(self) -> list[str]:
        heading, *details = self.summary()
        lines = [heading, *(f"  {detail}" for detail in details)]
        for condition, library in self.branches():
            first, *rest = library._outline()
            lines += [f"  {condition} -> {first}" if condition else f"  {first}", *(f"  {line}" for line in rest)]
        return lines

    def __str__(self) -> str:
        return "\n".join(self._outline())

    def __repr__(self) -> str:
        return f"<{self.summary()[0]}>"

    def _picture(self) -> Diagram:
        from kgraph.viz.libraries import library_diagram

        return library_diagram(self)

    def to_pydot(self) -> pydot.Dot:
        """The tree as a pydot graph."""
        return self._picture().to_pydot()

    def draw(self, path: str | PathLike[str]) -> None:
        """Write the tree to a .svg, .png, .pdf or .dot file."""
        self._picture().save(path)

    def _repr_svg_(self) -> str | None:
        return self._picture().svg_or_none()


def _checked(library: Library) -> Library:
    if not isinstance(library, Library):
        raise ArgumentError(f"expected a library, such as Single(solution); not {library!r}")
    return library


def _checked_solution(solution: Solution) -> Solution:
    if not isinstance(solution, Solution):
        raise ArgumentError(f"expected a selection.Solution, not {solution!r}")
    return solution


class Single(Library):
    """A library of one solution, which it gives wherever that solution's predicate holds."""

    def __init__(self, solution: Solution | None = None) -> None:
        self.solution = None if solution is None else _checked_solution(solution)

    def summary(self) -> list[str]:
        if self.solution is None:
            return ["Single: empty"]
        condition = str(self.solution.predicate)
        return [f"Single: {self.solution}", *[f"if {condition}"] * (condition != "always")]

    def _best(self, query: Query, trace: Trace | None) -> Solution | None:
        if trace:
            trace.note(self.summary()[0], self.solution.predicate.refusals(query) if self.solution else ())
        return self.solution if self.solution and self.solution.predicate(query) else None

    def _listed(self, query: Query | None) -> Iterable[Solution]:
        return [self.solution] if self.solution else []


class FreeSize(Library):
    """A pool of solutions with no table: `find_all` sees them, and `find_best` does not."""

    def __init__(self, solutions: Iterable[Solution] = ()) -> None:
        self.solutions = tuple(map(_checked_solution, solutions))

    def summary(self) -> list[str]:
        return [f"FreeSize: {len(self.solutions)} solution(s)"]

    def _best(self, query: Query, trace: Trace | None) -> None:
        if trace:
            trace.note(f"{self.summary()[0]}, and no table to choose by")

    def _listed(self, query: Query | None) -> Iterable[Solution]:
        return self.solutions


class _Rows(Library):
    """Ordered (predicate, library) pairs. The first solution wins: a row that answers None is passed over."""

    _noun: ClassVar[str]

    def __init__(self, rows: Iterable[tuple[Predicate, Library]] = ()) -> None:
        self.rows: list[tuple[Predicate, Library]] = []
        for row in rows:
            if not (isinstance(row, tuple | list) and len(row) == 2):
                raise ArgumentError(f"a row is a (predicate, library) pair, not {row!r}")
            self.append(*row)

    def append(self, predicate: Predicate, library: Library) -> None:
        """Add a row, which is tried after the others."""
        check_predicate(predicate)
        self.rows.append((predicate, _checked(library)))

    def branches(self) -> list[tuple[str, Library]]:
        return [(str(predicate), library) for predicate, library in self.rows]

    def _best(self, query: Query, trace: Trace | None) -> Solution | None:
        for number, (predicate, library) in enumerate(self.rows):
            inner = trace and trace.note(f"{self._noun} row {number}: {predicate}", predicate.refusals(query))
            if predicate(query) and (solution := library._best(query, inner)):
                return solution
        return None

    def _listed(self, query: Query | None) -> Iterator[Solution]:
        for predicate, library in self.rows:
            if query is None or predicate(query):
                yield from library._listed(query)


class HardwareRows(_Rows):
    """Ordered (predicate, library) rows that test the hardware. The first to hold and give a solution wins."""

    _noun = "hardware"


class ProblemRows(_Rows):
    """Ordered (predicate, library) rows that test the problem. The first to hold and give a solution wins."""

    _noun = "problem"


class ProblemMap(Library):
    """A library for each `operation_identifier`. Only the problem's own is asked."""

    def __init__(self, libraries: Mapping[str, Library] | None = None) -> None:
        self.libraries = {str(key): _checked(library) for key, library in dict(libraries or {}).items()}

    def branches(self) -> list[tuple[str, Library]]:
        return list(self.libraries.items())

    def _best(self, query: Query, trace: Trace | None) -> Solution | None:
        library = self.libraries.get(query.operation)
        if trace:
            missing = "" if library else f" is not among {', '.join(self.libraries) or 'the keys of an empty map'}"
            trace = trace.note(f"operation {query.operation}{missing}")
        return library._best(query, trace) if library else None

    def _listed(self, query: Query | None) -> Iterator[Solution]:
        for operation, library in self.libraries.items():
            if query is None or operation == query.operation:
                yield from library._listed(query)


class Master(Library):
    """A root that also numbers solutions. With None for `solutions`, it numbers those that `library` holds."""

    def __init__(self, solutions: Mapping[int, Solution] | None, library: Library, version: str | None = None) -> None:
        self.library, self.version = _checked(library), version
        numbered = dict(enumerate(dict.fromkeys(library._listed(None))) if solutions is None else solutions)
        self.solutions = {index: _checked_solution(solution) for index, solution in numbered.items()}

    def find_best(
        self, problem: Gemm | Conv, hardware: Hardware | None = None, *, index: int | None = None
    ) -> Solution | None:
        """The solution that would run the problem, or None. One that `index` forces must still pass its predicate."""
        return (self.library if index is None else Single(self.solutions.get(index))).find_best(problem, hardware)

    def branches(self) -> list[tuple[str, Library]]:
        return [("", self.library)]

    def summary(self) -> list[str]:
        return [f"Master: {len(self.solutions)} solution(s)" + (f", version {self.version}" if self.version else "")]

    def _best(self, query: Query, trace: Trace | None) -> Solution | None:
        return self.library._best(query, trace)

    def _listed(self, query: Query | None) -> Iterable[Solution]:
        return self.library._listed(query)
