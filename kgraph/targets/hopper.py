"""NVIDIA Hopper. The lane maps are those of "Matrix Fragments for wgmma.mma_async.m64nNk16" in the PTX manual."""

from kgraph.dtypes import DType
from kgraph.targets.lanemap import LaneMap, register, thread
from kgraph.targets.records import CopyEngine, MatrixInstruction, Multiprocessor, Rates, Target


def _fragment(columns: int) -> LaneMap:
    rows = (thread(4, 32), register(2, 2), thread(8, 4))
    return LaneMap.of(rows, (register(columns // 8, 4), thread(4), register(2)))


_WGMMA = [
    MatrixInstruction(f"wgmma_m64n{n}k16_{dtype}", 64, n, 16, dtype, 128, _fragment(n), _fragment(16))
    for dtype in (DType.F16, DType.BF16)
    for n in range(8, 257, 8)
] + [
    MatrixInstruction(f"wgmma_m64n{n}k32_{dtype}", 64, n, 32, dtype, 128, _fragment(n), None, transposes=False)
    for dtype in (DType.F8, DType.BF8)
    for n in range(8, 257, 8)
]

SM_90 = Target(
    name="sm_90",
    architecture="sm_90a",
    language="cuda",
    wave_size=32,
    max_threads=1024,
    multiprocessors=132,
    shared_bytes=232_448,
    registers=65_536,
    registers_per_thread=255,
    access_widths=(16, 8, 4, 2),
    instructions={instruction.name: instruction for instruction in _WGMMA},
    copy_engine=CopyEngine(alignment=16, max_rank=5, max_box=256, max_step=8),
    role_threads=128,
    stores_matrices=True,
    starts_launches_early=True,
    banks=32,
    sector_bytes=32,
    multiprocessor=Multiprocessor(
        threads=2048, workgroups=32, shared_bytes=233_472, reserved_bytes=1024, register_step=8
    ),
    rates=Rates(
        matrix_flops=989.4e12, vector_flops=66.9e12, dram_bytes=3.35e12, shared_bytes=132 * 128 * 1.98e9
    ),  # H100 SXM
)
