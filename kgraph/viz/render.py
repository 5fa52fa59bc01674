"""Laying DOT out, with the system's Graphviz or else the one inside pygraphviz."""

from __future__ import annotations

import shutil
import subprocess
from os import PathLike
from pathlib import Path

import pydot

from kgraph.errors import ArgumentError, ToolError, require
from kgraph.files import write_atomically

FORMATS = ("svg", "png", "pdf", "dot")


def picture_format(path: str | PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise ArgumentError(f"cannot draw to {path}; the name must end in {', '.join(f'.{f}' for f in FORMATS)}")
    return suffix


def render(picture: pydot.Dot, form: str) -> bytes:
    text = picture.to_string()
    if form == "dot":
        return text.encode()
    if program := shutil.which("dot"):
        done = subprocess.run([program, f"-T{form}"], input=text.encode(), capture_output=True, check=False)
        if done.returncode:
            raise ToolError(f"Graphviz failed: {done.stderr.decode(errors='replace')}")
        return done.stdout
    pygraphviz = require("pygraphviz", "drawing without Graphviz's dot program", "'kgraph-toolkit[viz]'")
    return pygraphviz.AGraph(string=text).draw(format=form, prog="dot")


def draw(picture: pydot.Dot, path: str | PathLike[str]) -> None:
    write_atomically(path, render(picture, picture_format(path)))


def notebook_svg(picture: pydot.Dot) -> str | None:
    """None makes a notebook fall back on text."""
    try:
        return render(picture, "svg").decode()
    except ToolError:
        return None
