"""A kernel graph as a pydot graph."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

import pydot

from kgraph.errors import ArgumentError
from kgraph.graph import edges
from kgraph.graph.effects import STORAGE
from kgraph.graph.hypergraph import Hypergraph
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.text import attributes, role_name

_PARTS = ("coordinates", "control")
_INDEX, _DATA, _OPERATION, _FAINT = "#d6e9f8", "#fde3b8", "#d5f0e3", "#888888"
_LABEL_WIDTH = 44


def quoted(lines: Iterable[str]) -> str:
    """A DOT string in which every character stands for itself."""
    text = ["".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines]
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in text) + '"'


def blank_picture(name: str, **attributes: Any) -> pydot.Dot:
    picture = pydot.Dot(name, graph_type="digraph", fontname="Helvetica", bgcolor="white", **attributes)
    picture.set_node_defaults(fontname="Helvetica", fontsize="10", shape="box", style='"rounded,filled"')
    picture.set_edge_defaults(fontname="Helvetica", fontsize="9", arrowsize="0.7")
    return picture


def to_pydot(graph: KernelGraph, part: str) -> pydot.Dot:
    if part not in (*_PARTS, "both"):
        raise ArgumentError(f"part must be 'coordinates', 'control' or 'both', not {part!r}")
    picture = blank_picture("kernel", newrank="true")
    for name in _PARTS if part == "both" else (part,):
        cluster = pydot.Subgraph(f"cluster_{name}", label=name, color=quoted([_FAINT]))
        _add_elements(cluster, graph, getattr(graph, name))
        picture.add_subgraph(cluster)
    for link in graph.mapper.connections() if part == "both" else ():
        style: dict[str, Any] = {
            "style": "dotted",
            "color": quoted([_FAINT]),
            "constraint": "false",
            "arrowhead": "none",
        }
        tooltip = quoted([role_name(link.role, link.axis)])
        picture.add_edge(pydot.Edge(f"control{link.op}", f"coordinate{link.dimension}", tooltip=tooltip, **style))
    return picture


def _add_elements(cluster: pydot.Subgraph, graph: KernelGraph, part: Hypergraph) -> None:
    prefix = part.tag_type.graph

    def label(tag: int, heading: str) -> str:
        details = attributes(graph, part[tag])
        return quoted(
            [heading, *(line for detail in details for line in textwrap.wrap(detail, _LABEL_WIDTH, max_lines=3))]
        )

    for tag in part.nodes():
        colour = _OPERATION if part is graph.control else _DATA if isinstance(part[tag], STORAGE) else _INDEX
        text = label(tag, f"{type(part[tag]).__name__} {tag}")
        cluster.add_node(pydot.Node(f"{prefix}{tag}", label=text, fillcolor=quoted([colour])))
    for tag in part.edges():
        inputs, outputs, text = part.inputs(tag), part.outputs(tag), label(tag, type(part[tag]).__name__)
        solid = isinstance(part[tag], edges.IndexEdge | edges.Sequence)
        style: dict[str, Any] = {"style": "solid" if solid else "dashed"}
        if len(inputs) == len(outputs) == 1:
            cluster.add_edge(pydot.Edge(f"{prefix}{inputs[0]}", f"{prefix}{outputs[0]}", label=text, **style))
            continue
        cluster.add_node(pydot.Node(f"{prefix}{tag}", label=text, shape="plain", style="solid"))
        for ends, inward in ((inputs, True), (outputs, False)):
            for number, node in enumerate(ends):  # the formulas depend on this order
                tail, head = (f"{prefix}{node}", f"{prefix}{tag}")[:: 1 if inward else -1]
                numbering: dict[str, Any] = {"label": str(number)} if len(ends) > 1 and solid else {}
                cluster.add_edge(pydot.Edge(tail, head, arrowhead="none" if inward else "normal", **style, **numbering))
