"""`kgraph draw` and `kgraph report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kgraph.cli.files import File, PipelineFile, SizeOptions, StageNumber, TargetName
from kgraph.errors import ArgumentError

_KINDS = ("graph", "diff", "address", "layout", "banks", "timeline", "tiles", "stages", "roofline")
_OPTIONS = {
    "--part": ("graph", "diff"),
    "--collapse": ("graph",),
    "--after": ("graph", "diff", "address", "layout"),
    "--of": ("address", "layout", "banks"),
    "--size": ("timeline", "tiles"),
}


def draw(
    file: File,
    output: Annotated[Path, Option("--output", "-o", help="A .svg, .png, .pdf or .dot file.")],
    kind: Annotated[str, Option(help=f"One of {', '.join(_KINDS)}: the functions of kg.viz.")] = "graph",
    stage: Annotated[int | None, Option(help="This stage of a plan, and not its main one.")] = None,
    after: Annotated[
        str | None, Option(metavar="PASS", help="The graph after this pass; 'build' is the first.")
    ] = None,
    part: Annotated[str | None, Option(help="control, coordinates or both.")] = None,
    collapse: Annotated[list[str] | None, Option(help="Close this loop or role: a name or a tag.")] = None,
    of: Annotated[str | None, Option(help="The access, tile or buffer: a name or a tag.")] = None,
    size: SizeOptions = None,
) -> None:
    """Draw a saved graph, plan or selection library."""
    from kgraph import viz
    from kgraph.analysis.report import size_names
    from kgraph.cli.saved import read_sizes
    from kgraph.io import load
    from kgraph.planning.selection import Library
    from kgraph.viz.subjects import history_of, lowered

    if kind not in _KINDS:
        raise ArgumentError(f"there is no kind {kind!r}; choose from {', '.join(_KINDS)}")
    given = {"--part": part, "--collapse": collapse, "--after": after, "--of": of, "--size": size}
    for flag in (flag for flag, value in given.items() if value and kind not in _OPTIONS[flag]):
        raise ArgumentError(f"{flag} goes only with --kind {' or '.join(_OPTIONS[flag])}")
    if needed := {"diff": "" if after else "--after", "address": "" if of else "--of"}.get(kind):
        raise ArgumentError(f"--kind {kind} needs {needed}")
    loaded = load(file)
    if isinstance(loaded, Library) and kind == "graph":
        return loaded.draw(output)
    subject, handle = _subject(file, loaded, stage), _handle(of) if of else None
    if after and kind != "diff":
        subject = history_of(subject)[after]
    sizes = read_sizes(size, size_names(lowered(subject))) if size else None
    pictures: dict[str, Any] = {
        "graph": lambda: viz.graph(subject, part, collapse=map(_handle, collapse or ())),
        "diff": lambda: viz.diff(history_of(subject), after or "", part=part),
        "address": lambda: viz.address(subject, handle or ""),
        "layout": lambda: viz.layout(subject, handle),
        "banks": lambda: viz.banks(subject, buffer=handle),
        "timeline": lambda: viz.timeline(subject, sizes=sizes),
        "tiles": lambda: viz.tiles(subject, sizes),
        "stages": lambda: viz.stages(loaded),
        "roofline": lambda: viz.roofline(loaded),
    }
    pictures[kind]().save(output)


def _handle(text: str) -> str | int:
    return int(text) if text.isdecimal() and len(text) < 19 else text


def _subject(file: Path, loaded: Any, stage: int | None) -> Any:
    from kgraph import KernelGraph, Plan

    if not isinstance(loaded, KernelGraph | Plan):
        raise ArgumentError(f"{file} holds neither a graph nor a plan")
    stages = loaded.stages if isinstance(loaded, Plan) else [loaded]
    if stage is not None and stage not in range(len(stages)):
        raise ArgumentError(f"there is no stage {stage}; it has {len(stages)}, counting from 0")
    return loaded if stage is None else stages[stage]


def report(
    file: File,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, the file's name with .html.")] = None,
    pipeline: PipelineFile = None,
    stage: StageNumber = None,
    target: TargetName = None,
    size: SizeOptions = None,
) -> None:
    """Write one HTML page that works offline: why this kernel, each pass, the analyses and the source."""
    from kgraph.cli.saved import Saved, read_sizes

    saved, output = Saved(file, pipeline, stage, target), output or file.with_suffix(".html")
    saved.plan.report(output, read_sizes(size or (), saved.symbols()))
    print(output)
