"""What a pass did. Tags survive a rewrite, so elements are matched by them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kgraph.errors import ArgumentError, GraphError
from kgraph.graph.hypergraph import Hypergraph
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.text import role_name
from kgraph.passes import History
from kgraph.viz.dot import printable
from kgraph.viz.graphs import title_of
from kgraph.viz.outline import Nesting
from kgraph.viz.picture import Diagram, Picture
from kgraph.viz.sheet import Sheet, check_part, diagram
from kgraph.viz.subjects import Subject, graph_of


class Changes(NamedTuple):
    """The elements that are "added", "removed" or "changed"."""

    operations: dict[int, str]
    coordinates: dict[int, str]
    orderings: dict[int, str]  # the control graph's edges

    @classmethod
    def between(cls, before: KernelGraph, after: KernelGraph) -> Changes:
        control = _compared(before.control, after.control)
        links = {*before.control.edges(), *after.control.edges()}
        common = set(before.control.nodes()) & set(after.control.nodes())
        remapped = [op for op in common if set(before.mapper.of_op(op)) != set(after.mapper.of_op(op))]
        operations = dict.fromkeys([*remapped, *_moved(before, after, common)], "changed")
        operations |= {tag: mark for tag, mark in control.items() if tag not in links}
        orderings = {tag: mark for tag, mark in control.items() if tag in links}
        return cls(operations, _compared(before.coordinates, after.coordinates), orderings)

    def __str__(self) -> str:
        parts = {"operations": self.operations, "coordinate elements": self.coordinates}
        parts |= {} if self.operations else {"control edges": self.orderings}
        return "; ".join(f"{name}: {tally(marks)}" for name, marks in parts.items() if marks) or "nothing changed"


def tally(marks: dict[int, str]) -> str:
    return ", ".join(f"{count:,} {mark}" for mark, count in sorted(Counter(marks.values()).items()))


def _compared(before: Hypergraph, after: Hypergraph) -> dict[int, str]:
    old, new = (
        {tag: (part[tag], part.is_edge(tag) and (part.inputs(tag), part.outputs(tag))) for tag in part}
        for part in (before, after)
    )
    marks = {tag: "changed" for tag in old if tag in new and old[tag] != new[tag]}
    return marks | dict.fromkeys(old.keys() - new.keys(), "removed") | dict.fromkeys(new.keys() - old.keys(), "added")


def _moved(before: KernelGraph, after: KernelGraph, common: set[int]) -> Iterator[int]:
    """Those that changed places with others, or went into or out of a frame that both graphs have."""
    try:
        nestings = Nesting(before), Nesting(after)
    except GraphError:
        return
    frames: list[dict[int | None, int | None]] = [{None: None}, {None: None}]
    for nesting, frame in zip(nestings, frames, strict=True):
        for op in nesting.inside(None):
            frame[op] = parent if (parent := nesting.parent[op]) in common else frame[parent]
    old, new = ([op for op in frame if op in common] for frame in frames)
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    kept = {op for start, _, length in blocks for op in old[start : start + length]}
    yield from (op for op in common if op not in kept or frames[0][op] != frames[1][op])


def diff(before: Subject | History, after: Subject | str | int, *, part: str | None = None) -> Picture:
    """Draw two graphs, one rewritten from the other, and mark what was added, removed and changed.

    `diff(history, "persist")` shows one pass of a history. `part` is as for `graph`; by default it is the
    control graph, unless only the coordinates changed. What is far from any change is left out.
    """
    if isinstance(before, History) and isinstance(after, str | int):
        number = _pass_number(before, after)
        return diff_diagram(before[number - 1], before[number], before.names[number], part)
    if isinstance(before, History) or isinstance(after, str | int):
        raise ArgumentError("diff takes two graphs, or a history and the name or number of one of its passes")
    return diff_diagram(graph_of(before), graph_of(after), title_of(graph_of(after)), part)


def _pass_number(history: History, key: str | int) -> int:
    if isinstance(key, str):
        history[key]  # says why a pass is absent
    number = history.names.index(key) if isinstance(key, str) else key
    if not 0 < abs(number) < len(history):
        raise ArgumentError(f"{key!r} is not one of this history's passes, which count from 1 to {len(history) - 1}")
    return number


def diff_diagram(before: KernelGraph, after: KernelGraph, title: str, part: str | None = None) -> Diagram:
    changes = Changes.between(before, after)
    if part is None:
        in_body = changes.orderings or changes.operations.keys() - set(after.control.roots())
        part = "coordinates" if changes.coordinates and not in_body else "control"
    check_part(part)
    focus = {*changes.operations, *_places(before, after), *_places(after, before)}
    remarks = {op: _how(before, after, op) for op, mark in changes.operations.items() if mark == "changed"}

    def fill(sheet: Sheet) -> None:
        sheet.notes.append(str(changes))
        sides = [("before", before), ("after", after)]
        for side, graph in sides[::-1] if part == "coordinates" else sides:  # from left to right, the last is on top
            panel = sheet.panel(side)
            if part != "coordinates" and changes.orderings and not changes.operations:
                near = _near(graph.control, changes.orderings)
                sheet.elements(graph, graph.control, panel, near, side, changes.orderings)
            elif part != "coordinates":
                sheet.control(graph, panel, focus=focus, prefix=side, marks=changes.operations, remarks=remarks)
            if part != "control":
                near = _near(graph.coordinates, changes.coordinates, (after if graph is before else before).coordinates)
                sheet.elements(graph, graph.coordinates, panel, near, side, changes.coordinates)

    return diagram(title, part, fill)


def _places(graph: KernelGraph, other: KernelGraph) -> Iterator[int]:
    """The operations of both that are next to one that only `graph` has: they show its place in the other."""
    for edge in graph.control.edges():
        source, target = *graph.control.inputs(edge), *graph.control.outputs(edge)
        if (source in other.control) != (target in other.control):
            yield source if source in other.control else target


def _how(before: KernelGraph, after: KernelGraph, op: int) -> str:
    """The fields and roles of an operation that differ."""
    old, new = before.control[op], after.control[op]
    if type(old) is not type(new):
        return "its kind"
    links = set(before.mapper.of_op(op)) ^ set(after.mapper.of_op(op))
    names = [name for name, value in vars(new).items() if value != getattr(old, name)]
    return printable(", ".join(names + sorted({role_name(link.role, 0) for link in links})), 28) or "moved"


def _near(part: Hypergraph, marks: dict[int, str], other: Hypergraph | None = None) -> list[int]:
    """The marked elements, and the nodes at which marked edges end in the other graph."""
    ends = (other.neighbours(tag) for tag in marks if other and tag in other and other.is_edge(tag))
    return sorted(tag for tag in set(marks).union(*ends) if tag in part)
