"""How the time and memory of work on a graph grow from 10,000 elements to 100,000. No GPU is needed.

Each size runs in fresh processes: the time is the least of three, and the memory is the peak that Python allocates.
"""

from __future__ import annotations

import gc
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kgraph import lang, passes, transforms
from kgraph.dtypes import DType
from kgraph.errors import ToolError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import ref
from kgraph.graph.kernel import KernelGraph
from kgraph.io import load, save

SIZES = (10_000, 100_000)
_RUNS = 3


def _program(elements: int) -> KernelGraph:
    """From the builder: a long run of loads and arithmetic, each step needing the one before."""

    @lang.kernel(x=lang.In("M 32"), y=lang.Out("32"))
    def chain(x: lang.Tensor, y: lang.Tensor) -> None:
        total = x[0, :]
        for step in range(round(elements / 13.2)):
            total = total * 0.5 + x[step % 4, :]
        y[:] = total

    return chain


def _by_hand(elements: int, link: type[edges.ControlEdge] | None) -> KernelGraph:
    """Operations that follow each other, nest, or are unordered; and an index passed down a chain as long."""
    graph = KernelGraph()
    last = root = graph.control.add(ops.Kernel("by_hand"))
    index = graph.coordinates.add(dims.Grid(size=4))
    graph.mapper.connect(root, index, dims.Grid)
    for _ in range(elements // 6):
        following = graph.coordinates.add(dims.Adhoc(size=4))
        graph.coordinates.add(edges.PassThrough(), [following], [index])
        index, op = following, graph.control.add(ops.Scope())
        graph.control.add((link if link and last != root else edges.Body)(), [last if link else root], [op])
        graph.control.add(edges.Body(), [op], [graph.control.add(ops.NOP())])
        last = op
    value = transforms.add_op(graph, ops.Assign(ref(index)), dest=graph.coordinates.add(dims.VGPR(DType.I32)))
    graph.control.add(edges.Body(), [last], [value])
    return graph


SHAPES: dict[str, Callable[[int], KernelGraph]] = {
    "tile program": _program,
    "chain": lambda elements: _by_hand(elements, edges.Sequence),
    "nest": lambda elements: _by_hand(elements, edges.Body),
    "fan": lambda elements: _by_hand(elements, None),
}


def _order(graph: KernelGraph) -> None:
    ordered = graph.control.inside(graph.root)
    graph.control.compare(ordered[0], ordered[-1])
    graph.control.before(ordered[-1])
    graph.control.topological()
    graph.coordinates.depth_first(graph.coordinates.nodes()[-1])


def _rewrite(graph: KernelGraph) -> None:
    cleaning = (passes.remove_duplicate_loads, passes.fuse_elementwise, passes.remove_dead_code)
    if len(passes.Pipeline(tuple(map(passes.Step, (passes.drop_implied_edges, *cleaning)))).run(graph)) < 2:
        raise ToolError("no pass changed the graph, so the benchmark would measure nothing")


def _measure(shape: str, elements: int, traced: bool) -> dict[str, float]:
    figures: dict[str, float] = {}

    def step(name: str, work: Callable[[], Any]) -> Any:
        gc.collect()  # so that a step pays for its own garbage only
        if traced:
            tracemalloc.start()
        start = time.process_time()
        result = work()
        figures[name] = tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start
        tracemalloc.stop()
        return result

    with tempfile.TemporaryDirectory() as folder:
        graph, path = step("build", lambda: SHAPES[shape](elements)), Path(folder, "graph.json")
        step("order", lambda: _order(graph))
        step("copy", graph.copy)
        step("rewrite", lambda: _rewrite(graph))
        step("save", lambda: save(graph, path))
        step("load", lambda: load(path))
    return figures | {"elements": len(graph.coordinates) + len(graph.control)}


def _in_a_fresh_process(shape: str, elements: int, traced: bool) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, json.dumps([shape, elements, traced])]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ToolError(f"the benchmark failed on a {shape} of {elements:,} elements:\n{done.stderr}")
    return json.loads(done.stdout)


def scaling() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        timed = [[_in_a_fresh_process(shape, size, False) for _ in range(_RUNS)] for size in SIZES]
        small_bytes, large_bytes = (_in_a_fresh_process(shape, size, True) for size in SIZES)
        for step in [name for name in small_bytes if name != "elements"]:
            small, large = (min(run[step] for run in runs) for runs in timed)
            row = {"graph": f"{shape} ({small_bytes['elements']:,} to {large_bytes['elements']:,})", "step": step}
            yield row | {
                "seconds": large,
                "time growth": large / small,
                "MiB": large_bytes[step] / 2**20,
                "memory growth": large_bytes[step] / small_bytes[step],
            }


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
