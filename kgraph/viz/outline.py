"""A control graph as nested lists of short rows, with its bookkeeping folded away."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import networkx as nx

from kgraph.errors import GraphError
from kgraph.graph import dims, edges, ops
from kgraph.graph.kernel import KernelGraph
from kgraph.viz.labels import TIMES, Label, counted, label_of

Kind = type[edges.ControlEdge]
_DEEPEST = 16
_SHORT_CONDITION = 16  # characters
_CONTEXT = 2  # the rows on each side of one that is in focus


@dataclass
class Item:
    """A row, or with `sections` a frame. It stands for all its `ops`, the chief one first."""

    label: Label
    ops: list[int]
    sections: dict[Kind, Section] = field(default_factory=dict)

    def walk(self) -> Iterator[Item]:
        yield self
        for section in self.sections.values():
            yield from section.walk()


@dataclass
class Section:
    items: list[Item]
    links: list[tuple[int, int]] | None = None  # the Sequence edges, unless each item simply follows the last

    def walk(self) -> Iterator[Item]:
        for item in self.items:
            yield from item.walk()


class Nesting:
    """Each operation's place. Unlike `control.walk` it takes fragments, but it too raises if they are tangled."""

    def __init__(self, graph: KernelGraph) -> None:
        control = graph.control
        self.order: nx.DiGraph = nx.DiGraph()
        self.order.add_nodes_from(control.nodes())
        homes: defaultdict[int, set[tuple[int | None, Kind]]] = defaultdict(set)
        for edge in control.edges():
            (source,), (target,) = control.inputs(edge), control.outputs(edge)
            if isinstance(control[edge], edges.Sequence):
                self.order.add_edge(source, target)
            else:
                homes[target].add((source, type(control[edge])))
        if not nx.is_directed_acyclic_graph(self.order):
            raise GraphError("its Sequence edges form a cycle")
        self.sections: defaultdict[int | None, dict[Kind, list[int]]] = defaultdict(dict)
        self.parent: dict[int, int | None] = {}
        for op in nx.lexicographical_topological_sort(self.order):
            homes[op] = homes[op].union(*(homes[other] for other in self.order.pred[op])) or {(None, edges.Body)}
            if len(homes[op]) > 1:
                raise GraphError(f"{control.describe(op)} is in two sections")
            ((self.parent[op], kind),) = homes[op]
            self.sections[self.parent[op]].setdefault(kind, []).append(op)
        if len(self.inside(None)) < len(self.parent):
            raise GraphError("an operation contains itself")

    def children(self, op: int | None) -> list[int]:
        return [child for kind in edges.SECTIONS for child in self.sections[op].get(kind, ())]

    def inside(self, op: int | None) -> list[int]:
        """In program order."""
        found, stack = [], self.children(op)[::-1]
        while stack:
            found.append(stack.pop())
            stack += self.children(found[-1])[::-1]
        return found


class Outline:
    """Outer operations come first in the `budget`, so what does not fit is the innermost, or the end of a list."""

    def __init__(self, graph: KernelGraph, budget: int, collapsed: Collection[int] = ()) -> None:
        self._graph, self._nesting = graph, Nesting(graph)
        self._shown: set[int] = set()
        self.is_cut = False
        queue: deque[tuple[int | None, int]] = deque([(None, 0)])
        while queue:
            op, depth = queue.popleft()
            children = [] if op in collapsed else self._nesting.children(op)
            fitting = children[: budget - len(self._shown)] if depth < _DEEPEST else []
            self.is_cut |= len(fitting) < len(children)
            self._shown.update(fitting)
            queue += [(child, depth + 1) for child in fitting]
        self.top = self._section(self._nesting.children(None))

    def _section(self, members: list[int]) -> Section:
        order, shown = self._nesting.order, [op for op in members if op in self._shown]
        rest = [inner for op in members[len(shown) :] for inner in (op, *self._nesting.inside(op))]
        gap = [_gap(rest, "more")] if rest else []
        if all(order.has_edge(*pair) for pair in itertools.pairwise(shown)):
            return Section([*self._joined([row for op in shown for row in self._folded(self._item(op))]), *gap])
        return Section([*map(self._item, shown), *gap], list(order.subgraph(shown).edges))

    def _item(self, op: int) -> Item:
        label, sections = label_of(self._graph, op), dict(self._nesting.sections[op])
        if sections and self._shown.isdisjoint(self._nesting.children(op)):
            return _closed(label, [op, *self._nesting.inside(op)])
        own = [op]
        for kind in (edges.Initialize, edges.ForLoopIncrement) if label.verb in ("for", "unroll") else ():
            assigned = [self._graph.mapper.get(each, "dest") for each in sections.get(kind, ())]
            if assigned == [self._graph.mapper.get(op, "dest")]:
                own += sections.pop(kind)  # the heading says as much
        return Item(label, own, {kind: self._section(sections[kind]) for kind in edges.SECTIONS if kind in sections})

    def _folded(self, item: Item) -> list[Item]:
        """Blocks, and the smallest loops and branches, become the rows within them."""
        payload, body = self._graph.control[item.ops[0]], item.sections.get(edges.Body)
        if body is None or len(item.sections) > 1 or body.links is not None:
            return [item]
        rows, is_flat = body.items, not any(row.sections for row in body.items)
        if isinstance(payload, ops.Block):
            rows = [row for row in rows if not self._is_counter(row)] or rows
            rows[0].ops += [*item.ops, *(op for row in body.items if row not in rows for op in row.ops)]
            return rows
        if item.label.verb == "unroll" and is_flat and len(rows) == 1:
            suffix = f"{TIMES} {item.label.text.rpartition(' in range')[2][1:-1]}"
            is_short = "," not in suffix
        else:
            suffix = f"if {item.label.text}"
            is_short = item.label.verb == "if" and is_flat and len(rows) <= 2 and len(suffix) <= _SHORT_CONDITION
        if not is_short:
            return [item]
        rows[0].ops += item.ops
        return [replace(row, label=row.label._replace(size=f"{row.label.size} {suffix}".strip())) for row in rows]

    def _is_counter(self, row: Item) -> bool:
        graph, dest = self._graph, self._graph.mapper.get(row.ops[0], "dest")
        variable = dest and isinstance(graph.control[row.ops[0]], ops.Assign) and graph.coordinates[dest]
        return isinstance(variable, dims.VGPR) and variable.size is not None

    def _joined(self, rows: list[Item]) -> list[Item]:
        """Neighbours that differ only in their last word, such as the steps of a shuffle, share a row."""
        joined: list[Item] = []
        for row in rows:
            stem, _, word = row.label.text.rpartition(" ")
            last = joined[-1].label if joined and row.label.verb in ("init", "shuffle") else None
            if last and last._replace(text="") == row.label._replace(text="") and last.text.startswith(stem):
                joined[-1] = Item(last._replace(text=f"{last.text}, {word}"), joined[-1].ops + row.ops)
            else:
                joined.append(row)
        return joined


def _closed(label: Label, members: list[int]) -> Item:
    return Item(label._replace(size=f"{len(members) - 1:,} inside"), members)


def _gap(members: list[int], word: str) -> Item:
    return Item(Label("structure", "…", counted(len(members), f"{word} operation")), members)


def focused(section: Section, wanted: Collection[int]) -> Section:
    """Only the frames that hold these operations stay open, and only the rows near them stay apart."""
    members = [[op for inner in item.walk() for op in inner.ops] for item in section.items]
    hot = [number for number, found in enumerate(members) if any(op in wanted for op in found)]

    def narrowed(number: int) -> Item:
        item = section.items[number]
        if any(op in wanted for op in members[number][len(item.ops) :]):
            return replace(item, sections={kind: focused(inner, wanted) for kind, inner in item.sections.items()})
        return _closed(item.label, members[number]) if item.sections else item

    def is_near(number: int) -> bool:
        return section.links is not None or any(abs(number - other) <= _CONTEXT for other in hot)

    items: list[Item] = []
    for near, group in itertools.groupby(range(len(members)), is_near):
        run = list(group)
        items += map(narrowed, run) if near or len(run) == 1 else [_gap([x for n in run for x in members[n]], "other")]
    return Section(items, section.links)
