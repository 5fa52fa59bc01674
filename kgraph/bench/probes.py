"""Small kernels, the time of each of which is decided by one constant of `Timings`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import kgraph as kg
from kgraph import lang, passes
from kgraph.dtypes import DType
from kgraph.lang import In, Out, Span, Tensor, Value
from kgraph.targets.records import Target

_MIB = 1 << 20
_PASSES = 8  # over a buffer that should be in L2


class Probe(NamedTuple):
    constant: str
    plan: Callable[[], kg.Plan]
    sizes: Mapping[str, int]
    arrays: Mapping[str, Any] = {}


def _storing(width: int) -> kg.KernelGraph:
    @lang.kernel(y=Out(("G", width)))
    def storing(y: Tensor) -> None:
        y[lang.grid(y.shape[0]), :] = lang.zeros(1, width)

    return storing


def _many_launches() -> kg.Plan:
    @lang.plan(y=Out(("G", 128)))
    def launches(y: Any) -> None:
        for _ in range(8):
            _storing(128)(y)

    return launches


def _repeating(shape: tuple[int, int], step: Callable[[Value], Value], times: int = 8) -> kg.KernelGraph:
    """Each workgroup applies a step to a tile in registers, 8 times in each of T trips."""

    @lang.kernel(x=In(shape), trips=In("T"), y=Out(("G", *shape)))
    def repeating(x: Tensor, trips: Tensor, y: Tensor) -> None:
        group, tile = lang.grid(y.shape[0]), x[:, :]
        for _ in lang.loop(trips.shape[0]):
            for _ in range(times):
                tile = step(tile)
        y[group, :, :] = tile

    return repeating


def _multiply_add(tile: Value) -> Value:
    return lang.fma(tile, 0.5, 0.25)


def _mixed(tile: Value) -> Value:
    for _ in range(7):
        tile = _multiply_add(tile)
    return lang.exp2(-tile)


def _chained_products(rows: int = 64, between: int = 0, times: int = 4) -> kg.KernelGraph:
    """Each waits for the one before, and for the multiply-adds `between` them. The weights stay in shared memory."""

    @lang.kernel(x=In((rows, 64)), w=In("64 64", "f16"), trips=In("T"), y=Out(("G", rows, 64)))
    def chained_products(x: Tensor, w: Tensor, trips: Tensor, y: Tensor) -> None:
        group, tile, weights = lang.grid(y.shape[0]), x[:, :], w[:, :]
        for _ in lang.loop(trips.shape[0]):
            for _ in range(times):
                tile = tile.astype("f16") @ weights
                for _ in range(between):
                    tile = _multiply_add(tile)
        y[group, :, :] = tile

    return chained_products


def _summed_products(rows: int = 128) -> kg.KernelGraph:
    """Of the same two tiles, which are loaded once."""

    @lang.kernel(x=In((rows, 64), "f16"), w=In("64 128", "f16"), trips=In("T"), y=Out(("G", rows, 128)))
    def summed_products(x: Tensor, w: Tensor, trips: Tensor, y: Tensor) -> None:
        group, left, right, total = lang.grid(y.shape[0]), x[:, :], w[:, :], lang.zeros(rows, 128)
        for _ in lang.loop(trips.shape[0]):
            total += left @ right
        y[group, :, :] = total

    return summed_products


def _chasing() -> kg.KernelGraph:
    """Each load's address waits for the load before, though the table holds zeros.

    Each has a line to itself, since a miss also fetches the next sector; and there are far more lines than L1 holds.
    """

    @lang.kernel(table=In("N 32", "i32"), passes=In("P"), y=Out("1", "i32"))
    def chasing(table: Tensor, passes: Tensor, y: Tensor) -> None:
        column = table[0, 0]
        for _ in lang.loop(passes.shape[0]):
            for row in lang.loop(table.shape[0]):
                column = table[row, column]
        y[0] = column

    return chasing


def _reading(width: int = 16384) -> kg.KernelGraph:
    """Every workgroup reads the whole of x, P times, each from another row on."""

    @lang.kernel(x=In(("N", width)), passes=In("P"), y=Out(("G", width)))
    def reading(x: Tensor, passes: Tensor, y: Tensor) -> None:
        group, total = lang.grid(y.shape[0]), lang.zeros(1, width)
        for _ in lang.loop(passes.shape[0]):
            for row in lang.loop(x.shape[0]):
                total += x[(row + group) % x.shape[0], :]
        y[group, :] = total

    return reading


def _writing(width: int = 4096) -> kg.KernelGraph:
    @lang.kernel(y=Out(("G", "N", width)))
    def writing(y: Tensor) -> None:
        group = lang.grid(y.shape[0])
        for row in lang.loop(y.shape[1]):
            y[group, row, :] = lang.full(1.0, 1, width)

    return writing


def _adding(width: int = 1024) -> kg.KernelGraph:
    """The workgroups share the N rows out, and each adds to its own."""

    @lang.kernel(groups=In("G"), y=lang.Accumulate(("N", width)))
    def adding(groups: Tensor, y: Tensor) -> None:
        y.atomic_add((lang.grid(groups.shape[0]) % y.shape[0], Span(0, width)), lang.full(1.0, 1, width))

    return adding


def _copying(width: int = 4096) -> kg.KernelGraph:
    @lang.kernel(x=In(("G", width)), y=Out(("G", width)))
    def copying(x: Tensor, y: Tensor) -> None:
        row = lang.grid(y.shape[0])
        y[row, :] = x[row, :]

    return copying


def _product(rows: int, columns: int, depth: int = 64) -> kg.KernelGraph:
    @lang.kernel(a=In("M K", "bf16"), b=In("N K", "bf16"), d=Out("M N", "bf16"))
    def product(a: Tensor, b: Tensor, d: Tensor) -> None:
        i, j = lang.grid(d.shape[0], tile=rows), lang.grid(d.shape[1], tile=columns)
        total = lang.zeros(i, j)
        for k in lang.loop(a.shape[1], tile=depth):
            total += a[i, k] @ b[j, k].T
        d[i, j] = total

    return product


def probes(target: Target) -> list[Probe]:
    """Each comes after those whose constants its time also depends on."""
    units, group = target.multiprocessors, 4 * target.wave_size

    def planned(kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], kg.Plan]:
        return lambda: kg.plan(kernel(*arguments), target.name, **options)

    alone, crowded = {"G": units, "T": 500}, {"G": 8 * units, "T": 100}
    repeating, pipeline = partial(planned, _repeating, threads=group), passes.default_pipeline()
    chained = partial(planned, _chained_products, pipeline=pipeline.without("persist"))
    lines = {"table": np.zeros((2 * _MIB // 128, 32), np.int32)}
    fragments = next(each for each in target.instructions_for(DType.F16) if not each.is_asynchronous)
    on_fragments = planned(_summed_products, 256, instruction=fragments.shape, threads=2 * group)
    found = [
        Probe("launch", planned(_storing, 128), {"G": 1}),
        Probe("next_launch", planned(_many_launches), {"G": 1}),
        Probe("dispatch", planned(_storing, 128), {"G": 500 * units}),
        Probe("workgroup_start", planned(_storing, 128, threads=1024), {"G": 200 * units}),
        Probe("clock_share", repeating((8, 4 * group), _multiply_add), crowded),
        Probe("instruction_latency", repeating((1, group), _multiply_add, 32), alone),
        Probe("logic_cycles", repeating((8, 4 * group), lambda tile: lang.maximum(-tile, -0.5)), crowded),
        Probe("special_cycles", repeating((8, 2 * group), lambda tile: lang.exp2(-tile)), crowded),
        Probe("interleaving", repeating((8, 4 * group), _mixed, 1), alone),
        Probe("issuing", repeating((8, 4 * group), _mixed, 1), crowded),
        Probe("shared_latency", repeating((4, target.wave_size), lambda tile: tile - tile.max(1), 2), alone),
        Probe("barrier_latency", repeating((1, group), lambda tile: lang.through_shared(tile + 1), 2), alone),
        Probe("l2_latency", planned(_chasing), {"P": _PASSES}, lines),
        Probe("dram_latency", planned(_chasing), {"P": 1}, lines),
        Probe("dram_share", planned(_copying, 256, threads=64), {"G": 131072}),
        Probe("sharing", planned(_copying, 256, threads=256), {"G": 131072}),
        Probe("port_bytes", planned(_reading, threads=1024), {"G": 8, "N": 64, "P": _PASSES}),
        Probe("store_cost", planned(_writing), {"G": 8, "N": 128}),
        Probe("atomic_sector", planned(_adding), {"G": 16384, "N": 256}),
        Probe("atomic_line", planned(_adding), {"G": 2048, "N": 1}),
        Probe("matrix_clock_share", chained(256, 32, 1, threads=4 * group), {"G": units, "T": 50}),
        Probe("fragment_share", on_fragments, alone | {"G": 8}),
    ]
    if target.tma:
        staged = partial(planned, _product, pipeline=pipeline.without("defer_stores"))
        found += [
            Probe("matrix_share", planned(_summed_products, threads=2 * group), alone | {"G": 8}),
            Probe("matrix_latency", planned(_chained_products, threads=group), alone),
            Probe("register_cost", chained(256, 6, 1, threads=4 * group), alone | {"G": 8}),
            Probe("tma_latency", staged(64, 8, num_stages=1), {"M": 64, "N": 64, "K": 16384}),
            Probe("tma_start", staged(64, 64), {"M": 512, "N": 1024, "K": 128}),
            Probe("line_cycles", staged(64, 8, 256), {"M": 64, "N": 64, "K": 65536 + 8}),
            Probe("box_cycles", staged(64, 8, 16, num_stages=16), {"M": 64, "N": 64, "K": 16384}),
            Probe("tma_bank_cost", planned(_product, 128, 128), {"M": 512, "N": 1024, "K": 8192}),
        ]
    return [
        *found,
        Probe("power_cost", planned(_product, 128, 256 if target.tma else 128), {"M": 6144, "N": 6144, "K": 6144}),
        Probe("l2_share", planned(_product, 64, 64), {"M": 4096, "N": 3584, "K": 3072}),
    ]
