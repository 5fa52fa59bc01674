"""How long the default picture of each built-in kernel takes, and of graphs too large to lay out. No GPU is needed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import kgraph as kg
from kgraph.graph import dims, edges, ops

_HEADS: dict[str, Any] = {"data_type": "bf16", "batch": 2, "nhead_q": 8, "nhead_k": 2, "hdim_q": 128, "hdim_v": 128}
_HUGE = 100_000  # elements


def plans() -> dict[str, kg.Plan]:
    def attention(target: str | None = None, **fields: Any) -> kg.Plan:
        return kg.plan(kg.Attention(**{**_HEADS, "seqlen_q": 2048, "seqlen_k": 2048, **fields}), target)

    def conv(direction: str) -> kg.Plan:
        return kg.plan(kg.Conv(n=8, c=64, k=128, size=56, filter=3, stride=2, padding=1, direction=direction))

    return {
        "GEMM": kg.plan(kg.Gemm(4096, 4096, 4096)),
        **{f"GEMM, {target}": kg.plan(kg.Gemm(4096, 4096, 4096), target) for target in ("sm_80", "gfx942")},
        "GEMM, f32": kg.plan(kg.Gemm(1024, 1024, 1024, "f32")),
        "GEMM, packed and split": kg.plan(kg.Gemm(255, 255, 8191, "f8", "rrr", out_dtype="f16"), split_k=4),
        "GEMM, Stream-K": kg.plan(kg.Gemm(2176, 2048, 8192), id="gemm_128x256x64_s4_stream+1"),
        **{f"convolution, {way}": conv(way) for way in ("forward", "backward_data", "backward_weights")},
        "attention": attention(mask_type="top_left"),
        "attention, gfx942": attention("gfx942", mask_type="top_left"),
        "attention, split": attention(api_family="fwd_splitkv", seqlen_q=1, num_splits=4),
        "attention, paged": attention(api_family="fwd_pagedkv", page_size=16),
        "attention, append": attention(api_family="fwd_appendkv", seqlen_q=16),
        "attention, backward": attention(api_family="bwd", mask_type="top_left", has_dropout=True, bias_type="alibi"),
    }


def _huge() -> dict[str, kg.KernelGraph]:
    chain, nest, indices = kg.KernelGraph(), kg.KernelGraph(), kg.KernelGraph()
    for part, node, edge in (
        (chain.control, ops.NOP(), edges.Sequence()),
        (nest.control, ops.Scope(), edges.Body()),
        (indices.coordinates, dims.Linear(8, 1), edges.PassThrough()),
    ):
        last = part.add(node)
        for _ in range(_HUGE // 2):
            part.add(edge, [last], [last := part.add(node)])
    return {"a chain of operations": chain, "a nest of operations": nest, "a chain of indices": indices}


def _seconds(graph: kg.KernelGraph, part: str | None) -> float:
    """CPU time, Graphviz's included; the least of three."""
    times = []
    for _ in range(3):
        start = sum(os.times()[:4])
        kg.viz.graph(graph, part)._repr_svg_()
        times.append(sum(os.times()[:4]) - start)
    return min(times)


def pictures() -> Iterator[dict[str, Any]]:
    """For a plan, its slowest stage. Lowering is not timed."""
    subjects = {name: [stage.graph for stage in plan.stages] for name, plan in plans().items()}
    for name, graphs in (subjects | {name: [graph] for name, graph in _huge().items()}).items():
        times = {
            f"{part or 'default'}, s": max(_seconds(g, part) for g in graphs) for part in (None, "coordinates", "both")
        }
        yield {"graph": name, "elements": max(len(g.control) + len(g.coordinates) for g in graphs), **times}
