"""kgraph's own kernels, beside the solution that `kgraph select` found."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from kgraph.errors import KGraphError, LimitError
from kgraph.planning.gemm import Gemm
from kgraph.planning.gemm.choice import Choice, Wishes, choose
from kgraph.planning.gemm.config import check_forced
from kgraph.planning.gemm.planner import workload
from kgraph.planning.gemm.shapes import obstacle_to
from kgraph.planning.selection import Hardware, Solution
from kgraph.planning.selection.tensile.nearest import nearest_to
from kgraph.targets import get_target

_WIDTH = 105


def kernels_beside(
    solution: Solution, problem: Gemm, hardware: Hardware, tile: tuple[int, int, int] | None
) -> dict[str, Any]:
    """The nearest kernel, and one with `tile`; or why there is none."""

    def estimated(choice: Choice) -> dict[str, Any]:
        return {"id": choice.config.id("gemm"), "estimated_microseconds": choice.seconds * 1e6}

    check_forced(tile, None, None)
    record: dict[str, Any] = dict.fromkeys(("nearest", "with_tile", "refusal"))
    try:
        target = get_target(hardware.processor).with_multiprocessors(hardware.cu_count)
        work = workload(problem, target)
        nearest = nearest_to(solution, work, target)
        choice = choose(problem, work, target, Wishes(id=nearest.id))
        record["nearest"] = asdict(nearest) | estimated(choice)
        if tile:
            computed = (tile[1], tile[0], tile[2]) if choice.config.swapped else tile
            if obstacle := obstacle_to(computed, target, work.dtype, work.out_dtype.bytes, choice.config.instruction):
                raise LimitError(f"{' x '.join(map(str, tile))} {obstacle}")
            wishes = Wishes(tile, split_k=choice.config.split_k, instruction=choice.config.instruction)
            record["with_tile"] = estimated(choose(problem, work, target, wishes))
    except KGraphError as refusal:
        record["refusal"] = str(refusal)
    return record


def lines_of(record: dict[str, Any]) -> Iterator[str]:
    def wrapped(label: str, text: str) -> str:
        return textwrap.fill(text, _WIDTH, initial_indent=f"  {label:<13}", subsequent_indent=" " * 15)

    def estimate(kernel: dict[str, Any]) -> str:
        return f"{kernel['id']}: an estimated {kernel['estimated_microseconds']:.4g} us"

    if nearest := record["nearest"]:
        yield f"  in kgraph    {estimate(nearest)}"
        if other := record["with_tile"]:
            yield f"  with --tile  {estimate(other)}"
        yield wrapped("", "These are a model's estimates for kgraph's kernels; nothing was measured.")
        yield from (wrapped("changed", line) for line in nearest["changed"])
        settings = (f"{name}={value}".replace(" ", "") for name, value in nearest["not_carried"].items())
        yield wrapped("not carried", ", ".join(settings) or "nothing")
    if record["refusal"]:
        yield wrapped("with --tile" if nearest else "in kgraph", f"none: {record['refusal']}")
