"""The picture of a whole graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import networkx as nx
import pydot

from kgraph.graph import dims, edges, ops
from kgraph.graph.effects import SHARED_BY_CHAINS
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.text import role_name
from kgraph.passes.base import Handle
from kgraph.viz.dot import quoted
from kgraph.viz.labels import formula, label_of, name_of
from kgraph.viz.palette import BLUE
from kgraph.viz.picture import Diagram, Picture
from kgraph.viz.sheet import Sheet, check_part, diagram
from kgraph.viz.subjects import Subject, graph_of, operations_named

_FEW_DIMENSIONS, _MANY_DIMENSIONS = 20, 40
_MOST_LINKS = 400


def graph(kernel: Subject, part: str | None = None, *, collapse: Handle | Iterable[Handle] = ()) -> Picture:
    """Draw a kernel's "control" graph, its "coordinates", or "both" with the mapper's links.

    By default `part` is "both" for a small graph, and "control" for any other. `collapse` closes loops, roles and
    branches, by their names or tags.
    """
    return graph_diagram(graph_of(kernel), part, collapse)


def graph_diagram(graph: KernelGraph, part: str | None = None, collapse: Handle | Iterable[Handle] = ()) -> Diagram:
    if part is None:
        is_small = 0 < len(graph.coordinates.nodes()) <= _FEW_DIMENSIONS
        part = "coordinates" if not len(graph.control) else "both" if is_small else "control"
    check_part(part)
    handles = list(collapse) if isinstance(collapse, Iterable) and not isinstance(collapse, str) else [collapse]
    frames = _frames(graph) if handles else {}
    collapsed = {op for handle in handles for op in operations_named(handle, frames, "loop, role or branch")}

    def fill(sheet: Sheet) -> None:
        sheet.notes += _summary(graph)
        if part == "control":
            sheet.control(graph, sheet.picture, collapsed).add_signals()
        elif part == "both":
            _add_both(sheet, graph, collapsed)
        elif len(graph.coordinates.nodes()) > _MANY_DIMENSIONS and sheet.holds(graph.coordinates):
            _add_chains(sheet, graph)
        else:
            sheet.elements(graph, graph.coordinates, sheet.picture, graph.coordinates)

    return diagram(title_of(graph), part, fill)


def title_of(graph: KernelGraph) -> str:
    kernels = graph.control.find(ops.Kernel)
    return label_of(graph, kernels[0]).text if kernels else "graph"


def _frames(graph: KernelGraph) -> dict[int, str]:
    """Each operation that holds others, with its name."""
    holders = {op for edge in graph.control.find(edges.SECTIONS) for op in graph.control.inputs(edge)}
    trips = {op: graph.mapper.get(op, dims.ForLoop) for op in sorted(holders)}
    return {op: name_of(graph, trip) if trip else getattr(graph.control[op], "name", "") for op, trip in trips.items()}


def _summary(graph: KernelGraph) -> Iterator[str]:
    if len(graph.control.find(ops.Kernel)) == 1 and (axes := graph.launch_axes()):
        kernel = graph.kernel
        grid = ", ".join(f"{name_of(graph, axis)} < {formula(graph, graph.coordinates[axis].size)}" for axis in axes)
        traits = [f"{kernel.level} level", kernel.target, f"{kernel.threads} threads" * bool(kernel.threads)]
        yield f"{', '.join(filter(None, traits))}; for each {grid}"


def _add_chains(sheet: Sheet, graph: KernelGraph) -> None:
    """Each index calculation by itself. Drawn together, the dimensions that they share would tangle them."""
    coordinates, chains = graph.coordinates, nx.utils.UnionFind()
    for edge in coordinates.find(edges.IndexEdge):
        ends = coordinates.neighbours(edge)
        chains.union(edge, *(end for end in ends if not isinstance(coordinates[end], SHARED_BY_CHAINS)))
    for number, tags in enumerate(sorted(map(sorted, chains.to_sets()), reverse=True)):  # the last is on top
        sheet.elements(graph, coordinates, sheet.picture, tags, f"chain{number}")
    sheet.notes.append(
        "Each index calculation is drawn apart, so the dimensions that they share are repeated. DataFlow and Layout "
        "edges, and dimensions that no formula uses, are left out: part='both' has them."
    )


def _add_both(sheet: Sheet, graph: KernelGraph, collapsed: set[int]) -> None:
    control = sheet.control(graph, sheet.panel("control"), collapsed)
    nodes = sheet.elements(graph, graph.coordinates, sheet.panel("coordinates"), graph.coordinates)
    links = {(control.anchor(c.op), nodes.get(c.dimension)): c for c in graph.mapper.connections()}
    drawn = [(tail, head, link) for (tail, head), link in links.items() if tail and head]
    for tail, head, link in drawn[:_MOST_LINKS]:
        role = quoted([role_name(link.role, link.axis)])
        style: dict[str, Any] = {"color": BLUE, "style": "dotted", "arrowhead": "none", "weight": "0"}
        style |= {"ltail": tail.cluster} if tail.cluster else {}
        sheet.picture.add_edge(pydot.Edge(tail.node, head, tooltip=role, **style))
    sheet.notes += ["Dotted lines are the mapper's links."] * bool(drawn)
    sheet.notes += [f"{len(drawn) - _MOST_LINKS:,} more are left out."] * (len(drawn) > _MOST_LINKS)
