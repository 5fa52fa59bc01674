"""The one type that every picture has, and the kind that Graphviz lays out."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import pydot

from kgraph.errors import ArgumentError, LimitError, ToolError
from kgraph.files import write_atomically
from kgraph.viz.render import lay_out

FORMATS = ("svg", "png", "pdf", "dot")


class Picture:
    """A diagram or a chart, as the functions of `kg.viz` give. It shows itself in Jupyter, and can be saved."""

    def __init__(self, title: str) -> None:
        self._title = title

    def save(self, path: str | PathLike[str]) -> None:
        """Write a .svg, .png or .pdf file, or a .dot file unless this is a chart."""
        form = Path(path).suffix.lower().removeprefix(".")
        if form not in FORMATS:
            raise ArgumentError(f"cannot draw to {path}; the name must end in {', '.join(f'.{f}' for f in FORMATS)}")
        write_atomically(path, self.to_pydot().to_string() if form == "dot" else self._render(form))

    def to_pydot(self) -> pydot.Dot:
        """The picture as a pydot graph. A chart has none."""
        raise ArgumentError(f"{self} is a chart, so it has no DOT; save it as .svg, .png or .pdf")

    def _render(self, form: str) -> bytes:
        raise NotImplementedError

    def _repr_svg_(self) -> str:
        return self._render("svg").decode()

    def __repr__(self) -> str:
        return f"<Picture: {self._title}>"


class Diagram(Picture):
    """`smaller` gives what to show instead, if Graphviz takes too long."""

    def __init__(self, title: str, dot: pydot.Dot, smaller: Callable[[], Diagram] | None = None) -> None:
        super().__init__(title)
        self._dot, self._smaller = dot, smaller

    def to_pydot(self) -> pydot.Dot:
        return self._dot

    def _render(self, form: str) -> bytes:
        try:
            return lay_out(self._dot.to_string(), form)
        except LimitError:
            if self._smaller is None:
                raise
            return self._smaller()._render(form)

    def svg_or_none(self) -> str | None:
        """None makes a notebook fall back on text."""
        try:
            return self._repr_svg_()
        except (ToolError, LimitError):
            return None
