"""Pictures of a whole graph, of one address in it, and of a finding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import networkx as nx
import pydot

from kgraph.errors import ArgumentError
from kgraph.graph import dims, edges, ops
from kgraph.graph.effects import SHARED_BY_CHAINS, chain
from kgraph.graph.expr import TRUE
from kgraph.graph.indexing import Indexer, positions
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.layouts import TileLayout
from kgraph.graph.text import role_name
from kgraph.passes.base import Handle
from kgraph.sim.findings import Finding, FindingKind
from kgraph.viz.dot import quoted
from kgraph.viz.labels import formula, label_of, name_of
from kgraph.viz.palette import BLUE, VERMILION
from kgraph.viz.picture import Diagram, Picture
from kgraph.viz.sheet import Sheet, check_part, diagram
from kgraph.viz.subjects import Subject, chosen, graph_of

_FEW_DIMENSIONS, _MANY_DIMENSIONS = 20, 40
_MOST_LINKS = 400
_LONGEST_FORMULA = 110  # characters


def graph(kernel: Subject, part: str | None = None, *, collapse: Handle | Iterable[Handle] = ()) -> Picture:
    """The "control" graph, the "coordinates", or "both" with the mapper's links.

    By default a small graph shows both, and any other its control graph. `collapse` closes loops, roles and
    branches, by their names or tags.
    """
    return graph_diagram(graph_of(kernel), part, collapse)


def graph_diagram(
    graph: KernelGraph,
    part: str | None = None,
    collapse: Handle | Iterable[Handle] = (),
    marks: Mapping[int, str] | None = None,
) -> Diagram:
    if part is None:
        is_small = 0 < len(graph.coordinates.nodes()) <= _FEW_DIMENSIONS
        part = "coordinates" if not len(graph.control) else "both" if is_small else "control"
    check_part(part)
    handles = list(collapse) if isinstance(collapse, Iterable) and not isinstance(collapse, str) else [collapse]
    frames = _frames(graph) if handles else {}
    collapsed = {op for handle in handles for op in chosen(handle, frames, "loop, role or branch")}

    def fill(sheet: Sheet) -> None:
        sheet.notes += _summary(graph)
        if (
            part == "coordinates"
            and len(graph.coordinates.nodes()) > _MANY_DIMENSIONS
            and sheet.holds(graph.coordinates)
        ):
            _add_chains(sheet, graph)
        elif part == "coordinates":
            sheet.elements(graph, graph.coordinates, sheet.picture, graph.coordinates)
        elif part == "control":
            drawing = sheet.control(graph, sheet.picture, collapsed, marks=marks)
            drawing.add_signals()
        else:
            _add_both(sheet, graph, collapsed)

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


def address(kernel: Subject, op: Handle) -> Picture:
    """Only the edges that give the address of one load, store or copy, and the formula that they come to.

    `op` is its tag, or the name of a tensor or buffer, which stands for the first access to it.
    """
    graph = graph_of(kernel)
    memories = {
        access: [link.dimension for link in graph.mapper.of_op(access) if link.role in (dims.User, dims.LDS)]
        for access in graph.control.walk(graph.root)
        if isinstance(graph.control[access], ops.Transfer | ops.BulkCopy)
    }
    named = {tag: name_of(graph, tag) for tags in memories.values() for tag in tags}
    if isinstance(op, str):
        shown = [chosen(op, named, "tensor or buffer")[0]]
        access = next(access for access, tags in memories.items() if shown[0] in tags)
    else:
        (access,) = chosen(op, {access: named[tags[0]] for access, tags in memories.items()}, "load, store or copy")
        shown = memories[access]
    lines, starts = _formulas(graph, access, shown)
    own = {tag for start in starts for tag in chain(graph, start)[0]}
    links = {
        e for tag in own for e in graph.coordinates.neighbours(tag) if isinstance(graph.coordinates[e], edges.IndexEdge)
    }

    def fill(sheet: Sheet) -> None:
        sheet.notes += lines
        sheet.elements(graph, graph.coordinates, sheet.picture, sorted(own | links))

    return diagram(f"{graph.control.describe(access)}: {label_of(graph, access).text}", "coordinates", fill)


def _formulas(graph: KernelGraph, op: int, memories: list[int]) -> tuple[list[str], list[int]]:
    """The address as lines of text, and a dimension from each chain that it passes through."""
    indexer, payload, lines, starts = Indexer(graph), graph.control[op], list[str](), list(memories)
    for memory in memories:
        if not isinstance(payload, ops.Transfer):
            offset, valid = indexer.address(memory, positions(graph.shape(memory)))
        else:
            is_own = isinstance(graph.coordinates[memory], payload.memory)
            offset, valid = (indexer.transfer_address if is_own else indexer.buffer_address)(op)
        name, whole = name_of(graph, memory), formula(graph, offset)
        if len(whole) > _LONGEST_FORMULA and isinstance(graph.coordinates[memory], dims.User):
            lines += _by_axis(indexer, op, name)
        else:
            lines += [f"{name}[{whole}]", *[f"masked unless {formula(graph, valid)}"] * (valid is not TRUE)]
    tile = graph.mapper.get(op, dims.MacroTile)
    for link in graph.coordinates.incoming(tile, edges.Layout) if tile else ():
        place = zip(("row", "column"), TileLayout(indexer, graph.coordinates.outputs(link)[0]).position, strict=True)
        lines += [f"{axis} = {formula(graph, index)}" for axis, index in place]
        starts += graph.coordinates.inputs(link)[:2]
    return lines, starts


def _by_axis(indexer: Indexer, op: int, name: str) -> Iterator[str]:
    """A long address reads better as an index for each axis of the tensor."""
    graph, indices = indexer.graph, indexer.tensor_indices(op)
    axes = [(f"i{number}", graph.coordinates[tag], indices[tag]) for number, tag in enumerate(indices)]
    terms = " + ".join(f"{index} * {formula(graph, axis.stride)}" for index, axis, _ in axes)
    yield f"{name}[{terms}], masked unless each index is in its range"
    yield from (
        f"{index} = {formula(graph, value)}, in range({formula(graph, axis.size)})" for index, axis, value in axes
    )
    if (mask := getattr(graph.control[op], "mask", TRUE)) is not TRUE:
        yield f"also masked unless {formula(graph, mask)}"


def finding(found: Finding) -> Picture:
    """What `kg.check` found, shown in the program: a race at its two accesses, a deadlock at its waits."""
    if not isinstance(found, Finding):
        raise ArgumentError(f"expected one of the findings that kg.check gives, not {type(found).__name__}")
    graph = found._graph
    if graph is None or not found.ops or not all(op in graph.control for op in found.ops):
        raise ArgumentError(f"there is no operation to show for this finding: {found}")
    is_pair = found.kind is FindingKind.RACE and len(found.ops) == 2
    remarks: dict[int, list[str]] = {}
    for number, (op, thread) in enumerate(zip(found.ops, found.threads, strict=True)):
        turn = ("first, ", "then ")[number] if is_pair else ""
        deed = "waits for ever" if found.kind is FindingKind.DEADLOCK else f"uses {found.address}"
        remarks.setdefault(op, []).append(f"{turn}thread {thread} {deed}")

    def fill(sheet: Sheet) -> None:
        sheet.notes.append(found.message)
        marks, lines = dict.fromkeys(found.ops, "at fault"), {op: "; ".join(texts) for op, texts in remarks.items()}
        drawing = sheet.control(graph, sheet.picture, focus=found.ops, marks=marks, remarks=lines)
        if is_pair and (ends := drawing.facing(*found.ops)):
            sheet.picture.add_edge(pydot.Edge(*ends, color=VERMILION, penwidth="2", dir="both", constraint="false"))

    return diagram(f"{found.kind.replace('_', ' ')} in {graph.kernel.name}", "control", fill)
