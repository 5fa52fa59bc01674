"""What a pass may ask about the hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kgraph.dtypes import DType
from kgraph.errors import GraphError
from kgraph.targets.lanemap import LaneMap


@dataclass(frozen=True)
class MatrixInstruction:
    """accumulator (m x n, fp32) += lhs (m x k) @ rhs (k x n), by `threads` threads together."""

    name: str
    m: int
    n: int
    k: int
    dtype: DType
    threads: int
    accumulator: LaneMap
    lhs_in_registers: LaneMap | None
    transposes: bool = True  # it can also read an operand that is contiguous across K

    @property
    def lhs(self) -> LaneMap:
        if self.lhs_in_registers is None:
            raise GraphError(f"{self.name} takes both its operands from shared memory")
        return self.lhs_in_registers

    def groups(self, rows: int, threads: int) -> tuple[int, int]:
        """How a product's groups of threads stand: down its rows if those are enough, else across its columns."""
        count = threads // self.threads
        return (1, count) if rows % (self.m * count) else (count, 1)


@dataclass(frozen=True)
class CopyEngine:
    """The limits of bulk tensor copies."""

    alignment: int
    max_rank: int
    max_box: int
    max_step: int


@dataclass(frozen=True)
class Multiprocessor:
    """What the workgroups that run together must share. Its registers are those that one workgroup may have."""

    threads: int
    workgroups: int
    shared_bytes: int
    reserved_bytes: int  # of shared memory, for each workgroup
    register_step: int  # a thread's registers come in multiples of this


@dataclass(frozen=True)
class Rates:
    """The maker's peak figures for the whole chip, for each second."""

    matrix_flops: float  # of 16-bit operands
    vector_flops: float  # of f32
    dram_bytes: float
    shared_bytes: float


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    architecture: str  # the compiler's name for it
    language: Literal["cuda", "hip"]
    wave_size: int
    max_threads: int
    multiprocessors: int
    shared_bytes: int  # for one workgroup
    registers: int  # for one workgroup
    registers_per_thread: int
    access_widths: tuple[int, ...]  # bytes, widest first
    instructions: dict[str, MatrixInstruction]
    copy_engine: CopyEngine | None
    role_threads: int | None  # the group of threads that can trade registers with other groups
    stores_matrices: bool
    starts_launches_early: bool  # a kernel can start, and then wait, while the one before it ends
    banks: int  # of shared memory, each 4 bytes wide
    sector_bytes: int  # the least that is moved to or from a tensor
    multiprocessor: Multiprocessor
    rates: Rates

    def instruction(self, name: str) -> MatrixInstruction:
        if name not in self.instructions:
            raise GraphError(f"{self.name} has no matrix instruction {name!r}")
        return self.instructions[name]

    def __repr__(self) -> str:
        return f"<Target {self.name}>"
