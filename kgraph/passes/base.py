"""What every pass has in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from kgraph.errors import GraphError, PassError
from kgraph.graph import dims, ops
from kgraph.graph.kernel import KernelGraph
from kgraph.transforms.cleanup import tidy

Options = ParamSpec("Options")
Rewrite = Callable[Concatenate[KernelGraph, Options], None]
Pass = Callable[Concatenate[KernelGraph, Options], KernelGraph]


def kernel_pass(rewrite: Rewrite[Options], level: ops.Level = ops.Level.TILE) -> Pass[Options]:
    """Turn a function that edits a graph into a pass: it returns a new graph, with its invariants checked."""

    @functools.wraps(rewrite)
    def run(graph: KernelGraph, /, *args: Options.args, **options: Options.kwargs) -> KernelGraph:
        if graph.kernel.level is not level:
            raise PassError(f"{rewrite.__name__} rewrites {level}-level graphs; take one from the stage's history")
        result = graph.copy()
        try:
            rewrite(result, *args, **options)
            tidy(result)
            result.validate()
        except GraphError as error:
            raise PassError(f"{rewrite.__name__}: {error}") from error
        return result

    return run


def thread_level_pass(rewrite: Rewrite[Options]) -> Pass[Options]:
    return kernel_pass(rewrite, ops.Level.THREAD)


def workitem(graph: KernelGraph) -> int:
    """The dimension that numbers the threads that compute. Its size is their count."""
    dimension = graph.mapper.get(graph.root, dims.Workitem)
    if dimension is None:
        raise GraphError("the kernel has no threads yet; run distribute_workgroups first")
    return dimension


def compute_threads(graph: KernelGraph) -> int:
    return graph.coordinates[workitem(graph)].size


def check_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise PassError(f"{name} must be an int from 1 to {most}, not {value!r}")
