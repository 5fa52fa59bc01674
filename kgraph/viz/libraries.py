"""A selection library as a pydot tree."""

from __future__ import annotations

import itertools
import textwrap

import pydot

from kgraph.planning.selection.libraries import Library
from kgraph.viz.dot import blank_picture, quoted
from kgraph.viz.palette import GREEN, SKY, tint
from kgraph.viz.picture import Diagram


def library_diagram(library: Library) -> Diagram:
    picture, numbers = blank_picture("library", rankdir="LR"), itertools.count()

    def add(node: Library) -> str:
        name, branches = f"library{next(numbers)}", node.branches()
        lines = [line for entry in node.summary() for line in textwrap.wrap(entry, 100, max_lines=3)]
        colour = tint(SKY if branches else GREEN)
        picture.add_node(pydot.Node(name, label=quoted(lines), shape="box", style="rounded,filled", fillcolor=colour))
        for number, (condition, child) in enumerate(branches):
            text = f"{number}: {condition}" if len(branches) > 1 else condition  # layout does not keep the order
            picture.add_edge(pydot.Edge(name, add(child), label=quoted(textwrap.wrap(text, 40, max_lines=8))))
        return name

    add(library)
    return Diagram(library.summary()[0], picture)
