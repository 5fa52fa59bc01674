"""The analytical model: how long each candidate would take, from the target's record. It needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kgraph.graph.descriptors import LINE_BYTES
from kgraph.planning.gemm.config import SMALLEST_STAGED
from kgraph.planning.gemm.shapes import Columns
from kgraph.planning.gemm.workload import Workload
from kgraph.targets.records import Target

_MICROSECOND, _NANOSECOND = 1e-6, 1e-9


@dataclass(frozen=True)
class Constants:
    """Shares are of the target's peak rates."""

    launch: float = 4.5  # us, until the first tile has arrived
    next_launch: float = 2.0  # us
    matrix_share: float = 0.85
    lone_group_share: float = 0.9  # of that, where one group of threads has a multiprocessor to itself
    vector_share: float = 0.5
    shared_share: float = 0.85
    dram_share: float = 0.9
    l2_speedup: float = 3.5  # over DRAM
    port_bytes: float = 110.0  # for each ns, into one multiprocessor
    latency: float = 0.9  # us, of a copy
    step: float = 25.0  # ns, for a trip's barriers
    box: float = 10.0  # ns, for the copy engine to start a box
    unaligned_element: float = 0.06  # ns, of a multiprocessor, for one that passes through registers
    tile: float = 0.3  # us, to drain the products
    staged_element: float = 0.02  # ns, for each byte of a result that the copy engine stores
    direct_element: float = 0.08  # ns, for one that threads store along their rows
    crossed_element: float = 0.2  # ns, for one that threads store across their rows
    coalesced_element: float = 0.1  # ns, for one that is not aligned
    read_element: float = 0.06  # ns, for one that the epilogue loads
    activation_element: float = 0.08  # ns
    atomic_element: float = 0.05  # ns
    paired_overlap: float = 0.3  # the share of an epilogue that a second workgroup does not hide
    pack_share: float = 0.6  # of DRAM's rate
    partials_share: float = 0.7  # of L2's rate
    slice: float = 0.05  # us, to add one more
    sharpness: float = 8.0  # of the corner between two limits


def estimate(work: Workload, target: Target, columns: Columns, constants: Constants = Constants()) -> Columns:
    """Each candidate's seconds, with the counts that they follow from."""
    c, rates, units = constants, target.rates, target.multiprocessors
    x = {name: column.astype(float) for name, column in columns.items()}
    down, across, steps = work.counts(x)
    tiles, area, slots = work.batch * down * across * x["split_k"], x["rows"] * x["columns"], units * x["resident"]
    rounds = np.maximum(np.ceil(tiles / slots), 1)
    share = np.ceil(steps / x["split_k"])
    left_over = tiles % slots * x["streamed"]
    trips = np.where(x["streamed"], tiles // slots * steps + np.ceil(left_over * steps / slots), rounds * share)
    running = np.where(x["streamed"], slots, np.clip(tiles, 1, slots))
    together = np.ceil(running / units)  # on the busiest multiprocessor
    dram = rates.dram_bytes * c.dram_share

    def limit(*times: Any) -> Any:
        return sum(np.maximum(time, 1e-15) ** c.sharpness for time in times) ** (1 / c.sharpness)

    loose = [(not operand.is_direct) * (1 - x[f"packed_{name}"]) for name, operand in (("a", work.a), ("b", work.b))]
    by_threads = (loose[0] * x["tile_m"] + loose[1] * x["tile_n"]) * x["tile_k"]
    stage_bytes = (x["rows"] + x["columns"]) * x["tile_k"] * work.dtype.bytes
    mean_running = np.where(x["streamed"], slots, tiles / rounds)
    fetching = np.maximum(
        stage_bytes * together / c.port_bytes * _NANOSECOND, stage_bytes * mean_running / (dram * c.l2_speedup)
    )
    waiting = c.latency * _MICROSECOND / np.maximum(x["stages"] - 1, 0.5)
    boxes = _boxes(work, x) * together * c.box * _NANOSECOND
    step = limit(_computing(work, target, x, c, together), fetching, waiting, boxes) + c.step * _NANOSECOND
    step += by_threads * c.unaligned_element * _NANOSECOND + (by_threads > 0) * c.latency * _MICROSECOND / 2
    epilogue = c.tile * _MICROSECOND + area * _storing(work, x, c) * _NANOSECOND
    exposed = np.where(together > 1, 2 * (1 + (rounds - 1) * min(c.paired_overlap, 1)), rounds) + x["streamed"]
    outputs = work.outputs(x)
    partials = 4 * np.where(
        x["streamed"], (slots + left_over) * area, (x["split_k"] > 1) * outputs * np.where(x["atomic"], 1, x["split_k"])
    )
    results = work.out.bytes * (1 + work.read_tiles)
    moving = (work.a.bytes + work.b.bytes + np.where(x["split_k"] > 1, 0, results / 2)) / dram
    seconds = c.launch * _MICROSECOND + limit(trips * step + exposed * epilogue, moving)
    slices = np.where(x["streamed"], slots / np.maximum(left_over, 1), np.where(x["atomic"], 1, x["split_k"]))
    finishing = (c.next_launch * (1 + x["atomic"]) + c.slice * slices) * _MICROSECOND
    seconds += (partials > 0) * (
        finishing + (partials + results * (1 - x["streamed"])) / (dram * c.l2_speedup * c.partials_share)
    )
    packed_bytes = x["packed_a"] * work.a.packed_bytes + x["packed_b"] * work.b.packed_bytes
    seconds += (x["packed_a"] + x["packed_b"]) * c.next_launch * _MICROSECOND + 2 * packed_bytes / (dram * c.pack_share)
    workspace = np.where(x["streamed"], 8 * slots * area, partials) + packed_bytes
    return {
        "workgroups": np.where(x["streamed"], slots, tiles),
        "rounds": rounds,
        "last_round_fill": np.where(x["streamed"], 1, tiles / slots - (rounds - 1)),
        "workspace_bytes": workspace + 256 * ((partials > 0) + x["packed_a"] + x["packed_b"]),
        "seconds": seconds,
    }


def _computing(work: Workload, target: Target, x: Columns, c: Constants, together: Any) -> Any:
    """One trip on one multiprocessor: the products, or the shared memory that feeds them."""
    rates, units = target.rates, target.multiprocessors
    flops = 2 * x["rows"] * x["columns"] * x["tile_k"] * together
    lone = np.where(x["threads"] * together > 128, 1, c.lone_group_share)
    on_units = flops * units / (rates.matrix_flops * 2 / work.dtype.bytes * c.matrix_share * lone)
    lines = x["rows"] / 64 * (64 + x["columns"]) + x["rows"] + x["columns"]
    feeding = lines * x["tile_k"] * work.dtype.bytes * together * units / (rates.shared_bytes * c.shared_share)
    reuse = 1 + 64 / x["rows"] + 64 / x["columns"]  # a thread tile loads less for each product, the larger it is
    on_threads = flops * units / (rates.vector_flops * c.vector_share) * reuse / 2
    return np.where(x["on_matrix_units"], np.maximum(on_units, feeding), on_threads)


def _boxes(work: Workload, x: Columns) -> Any:
    """A box is one swizzled line wide, so an operand that is contiguous across K takes more, and narrower, ones."""
    line, count = LINE_BYTES // work.dtype.bytes, np.zeros(1)
    for name, side in (("a", x["tile_m"]), ("b", x["tile_n"])):
        along_k = (getattr(work, name).along == "k") | (x[f"packed_{name}"] > 0)
        width = np.gcd(side.astype(int), line)
        count = count + np.where(along_k, x["tile_k"] / line * (1 + side / 64), side / width * (1 + x["tile_k"] / 64))
    return count


def _storing(work: Workload, x: Columns, c: Constants) -> Any:
    """Nanoseconds for each element of a tile."""
    is_split = x["split_k"] > 1
    along_rows = np.where(is_split, x["swapped"] == 0, x["swapped"] == (work.out.along == "m"))
    aligned = np.where(is_split, work.n % 4 == 0, work.out.is_direct)
    staged = np.where(aligned, c.staged_element * np.where(is_split, 4, work.out_dtype.bytes), c.coalesced_element)
    plain = np.where(x["rows"] * x["columns"] >= SMALLEST_STAGED, staged, c.direct_element)
    extras = work.read_tiles * c.read_element + work.has_activation * c.activation_element
    return np.where(along_rows, plain, c.crossed_element) + np.where(is_split, x["atomic"] * c.atomic_element, extras)
