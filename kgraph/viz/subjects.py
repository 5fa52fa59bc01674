"""What the functions of `viz` take: a graph, a stage or a plan; and an element's name or tag."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kgraph.analysis.binding import Sizes
from kgraph.errors import ArgumentError
from kgraph.graph import ops
from kgraph.graph.kernel import KernelGraph
from kgraph.passes import History, default_pipeline
from kgraph.passes.base import Handle
from kgraph.planning.plan import Plan
from kgraph.planning.stage import Stage
from kgraph.targets import target_of

Subject = KernelGraph | Stage | Plan


def _stage(subject: Any) -> Stage:
    """A plan stands for its main kernel: the one with the most products, or else the most operations."""

    def weight(stage: Stage) -> tuple[int, int]:
        control = stage._built_program().control
        return len(control.find((ops.TensorContraction, ops.Multiply))), len(control)

    if isinstance(subject, Plan) and subject.stages:
        return max(subject.stages, key=weight)
    if not isinstance(subject, Stage):
        raise ArgumentError(f"expected a KernelGraph, a stage, or a plan that has a stage; not {subject!r}")
    return subject


def graph_of(subject: Subject) -> KernelGraph:
    return subject if isinstance(subject, KernelGraph) else _stage(subject).graph


def program_of(subject: Subject) -> KernelGraph:
    return subject if isinstance(subject, KernelGraph) else _stage(subject)._built_program()


def history_of(subject: Subject) -> History:
    """A graph is lowered by the default pipeline."""
    if isinstance(subject, KernelGraph):
        subject = Stage(subject, default_pipeline(target_of(subject).name))
    return _stage(subject).history


def lowered(subject: Subject) -> KernelGraph:
    graph = graph_of(subject)
    return graph if graph.kernel.level is ops.Level.THREAD else history_of(graph)[-1]


def sizes_of(subject: Subject, known: set[str], sizes: Sizes | None) -> dict[str, int]:
    """The caller's sizes, over those of a plan's problem."""
    given = {str(name): size for name, size in (sizes or {}).items()}
    for name, size in given.items():
        if name not in known:
            raise ArgumentError(f"the kernel has no size {name}; it has {', '.join(sorted(known)) or 'none'}")
        if not hasattr(size, "__index__") or size < 0:
            raise ArgumentError(f"the size {name} must be an int of at least 0, not {size!r}")
    planned = subject._interface.sizes if isinstance(subject, Plan) else {}
    return {name: size for name, size in planned.items() if name in known and isinstance(size, int)} | given


def chosen(handle: Handle, names: dict[int, str], what: str) -> Sequence[int]:
    """The tags that have this name, or the one that is this tag."""
    found = [tag for tag, name in names.items() if handle == (name if isinstance(handle, str) else tag)]
    if not found:
        known = [f"{name} ({tag})" if name else str(tag) for tag, name in names.items()]
        listing = ", ".join(known[:40]) + ", …" * (len(known) > 40)
        raise ArgumentError(f"the graph has no {what} {handle!r}; it has {listing or 'none'}")
    return found
