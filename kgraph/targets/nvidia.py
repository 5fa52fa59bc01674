"""NVIDIA's cards from Ampere on.

The lane maps are those of the PTX manual's "Matrix Fragments" for wgmma.m64nNk16 and mma.m16n8k8, k16 and k32.
A multiprocessor's threads, workgroups, registers and shared memory are those of `cuda::arch_traits` in CUDA 13's
libcu++, the step of its registers is that of cuda_occupancy.h, and the limits of a box are those of cuda.h.
Rates are dense, with sums in f32. Each card's figures come from the documents named by it, as others quote them.
The L2 of the A100, H100 and B200 is in two halves that copy each other's data, so only one counts.
"""

from dataclasses import replace

from kgraph.dtypes import DType
from kgraph.targets.lanemap import LaneMap, register, thread
from kgraph.targets.records import (
    Banks,
    BoxLimits,
    CopyInstruction,
    MatrixInstruction,
    Multiprocessor,
    Rates,
    Target,
    Timings,
    loads_and_stores,
)

_HALVES, _BYTES = (DType.F16, DType.BF16), (DType.F8, DType.BF8)
_EVERYWHERE = (*_HALVES, DType.I8, DType.F32)
_KIB = 1024
_SUM_DEPTHS = dict.fromkeys(_BYTES, 128)  # their sums keep about 14 bits
_BOX = BoxLimits(max_rank=5, max_side=256, max_step=8)
_AMPERE_COPIES = (
    *loads_and_stores("ld.global", "st.global", "ld.shared", "st.shared"),
    CopyInstruction("cp.async", "global", "shared", (16, 8, 4), completion="queue"),
    CopyInstruction("ldmatrix", "shared", "registers", (16,), "wavefront"),
)
_HOPPER_COPIES = (
    CopyInstruction("stmatrix", "registers", "shared", (16,), "wavefront"),
    CopyInstruction("cp.async.bulk.tensor", "global", "shared", (16,), "leader", "mbarrier", _BOX),
    CopyInstruction("cp.async.bulk.tensor", "shared", "global", (16,), "leader", "queue", _BOX),
)


def _fragment(rows: int, columns: int, run: int = 2) -> LaneMap:
    """Four lanes share a row, each with `run` neighbours. A warp holds 8 or 16 rows, and a warpgroup 64."""
    halves = min(rows // 8, 2)
    return LaneMap.of(
        (thread(rows // 16, 32), register(halves, run), thread(8, 4)),
        (register(columns // (4 * run), 2 * run), thread(4), register(run)),
    )


def _wgmma(dtype: DType, n: int) -> MatrixInstruction:
    k, is_half = 32 // dtype.bytes, dtype in _HALVES
    lhs = _fragment(64, k) if is_half else None
    name, depth = f"wgmma_m64n{n}k{k}_{_called(dtype)}", _SUM_DEPTHS.get(dtype)
    return MatrixInstruction(
        name, 64, n, k, dtype, 128, _fragment(64, n), lhs, None, is_half, depth, dtype is DType.F32
    )


def _called(dtype: DType) -> str:
    return "tf32" if dtype is DType.F32 else dtype


def _mma(*dtypes: DType) -> dict[str, MatrixInstruction]:
    def one(dtype: DType) -> MatrixInstruction:
        k, run = 32 // dtype.bytes, 4 // dtype.bytes
        maps = _fragment(16, 8), _fragment(16, k, run), _fragment(8, k, run)
        name, depth = f"mma_m16n8k{k}_{_called(dtype)}", _SUM_DEPTHS.get(dtype)
        return MatrixInstruction(name, 16, 8, k, dtype, 32, *maps, sum_depth=depth, is_tf32=dtype is DType.F32)

    return {instruction.name: instruction for instruction in map(one, dtypes)}


def _card(
    capability: int,
    multiprocessors: int,
    threads: int,
    workgroups: int,
    shared_kib: int,
    clock: float,
    rates: tuple[float, float, float],
    cache_mib: float,
) -> Target:
    has_bytes = capability >= 89
    return Target(
        name=f"sm_{capability}",
        architecture=f"sm_{capability}",
        language="cuda",
        wave_size=32,
        multiprocessors=multiprocessors,
        shared_bytes=(shared_kib - 1) * _KIB,
        registers=65_536,
        registers_per_thread=255,
        instructions=_mma(*_EVERYWHERE, *_BYTES * has_bytes),
        lacks=() if has_bytes else _BYTES,
        copies=_AMPERE_COPIES,
        multiplies_pairs=True,
        since=89 if has_bytes else 80,
        banks=Banks(32, pairs_lanes=True),
        sector_bytes=32,
        multiprocessor=Multiprocessor(threads, workgroups, shared_kib * _KIB, reserved_bytes=_KIB, register_step=8),
        rates=Rates(*rates, shared_bytes=multiprocessors * 128 * clock),
        timings=Timings(cache_bytes=cache_mib * _KIB**2, port_bytes=64 * clock),
    )


# A100 SXM, 80 GB: NVIDIA's A100 whitepaper, and the datasheet for this card's memory.
SM_80 = _card(80, 108, 2048, 32, 164, 1.41e9, (312e12, 19.5e12, 2.039e12), 20)
# RTX 3090, RTX 4090 and RTX 5090: the appendices of the GA102, Ada and RTX Blackwell whitepapers.
SM_86 = _card(86, 82, 1536, 16, 100, 1.695e9, (71e12, 35.6e12, 0.936e12), 6)
SM_89 = _card(89, 128, 1536, 24, 100, 2.52e9, (165.2e12, 82.6e12, 1.008e12), 72)
SM_120 = _card(120, 170, 1536, 24, 100, 2.407e9, (209.5e12, 104.8e12, 1.792e12), 96)
# B200 and B300: an eighth of an HGX board, from its datasheet. That has neither the multiprocessors, which are as the
# cards report them, nor the clock, which follows from f32's rate. Its matrix rate is tcgen05's, and so only a bound.
SM_100, SM_103 = (_card(each, 148, 2048, 32, 228, 1.98e9, (2250e12, 75e12, 7.7e12), 63) for each in (100, 103))
_WGMMA = [
    _wgmma(dtype, n)
    for dtype in (*_EVERYWHERE, *_BYTES)
    for n in range(256, 0, -8)
    if dtype is not DType.I8 or n < 32 or n % 16 == 0
]
_H100_TIMINGS = Timings(
    cache_bytes=25 * _KIB**2,
    measured_on="NVIDIA H100 80GB HBM3",
    launch=3.04e-6,
    next_launch=6e-7,
    dispatch=6.01e-10,
    workgroup_start=2.16e-7,
    tma_start=7.77e-7,
    l2_latency=1.56e-7,
    tma_latency=4.08e-7,
    dram_latency=2.03e-7,
    atomic_sector=1.04e-11,
    atomic_line=3.68e-9,
    instruction_latency=3.92,
    shared_latency=24.1,
    barrier_latency=5.15,
    matrix_latency=19.1,
    logic_cycles=1.98,
    special_cycles=7.78,
    box_cycles=72.9,
    line_cycles=1.36,
    clock_share=0.984,
    matrix_clock_share=0.904,
    matrix_share=1.01,
    fragment_share=0.638,
    dram_share=0.928,
    register_cost=0.624,
    power_cost=0.127,
    port_bytes=1.34e11,
    l2_share=0.705,
    store_cost=2.11,
    tma_bank_cost=0.733,
    interleaving=1.41,
    issuing=1.79,
    sharing=2.26,
)
# H100 SXM: the H100 whitepaper, and the datasheet for its memory. The clock is that of f32's rate.
SM_90 = replace(
    _card(90, 132, 2048, 32, 228, 1.98e9, (989.4e12, 66.9e12, 3.35e12), 25),
    architecture="sm_90a",
    instructions={each.name: each for each in _WGMMA} | _mma(*_EVERYWHERE, *_BYTES),
    copies=_AMPERE_COPIES + _HOPPER_COPIES,
    role_threads=128,
    max_cluster=8,
    starts_launches_early=True,
    since=None,
    timings=_H100_TIMINGS,
)
