"""The GEMM problem, and the choice of a kernel for it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kgraph.dtypes import ARITHMETIC, DType, as_dtype
from kgraph.errors import ArgumentError, LimitError
from kgraph.graph.dims import Choice
from kgraph.graph.parameters import MAX_AXIS, Storage, dense_strides
from kgraph.graph.sizes import Size, is_symbolic, tile_count
from kgraph.kernels.activations import Activation
from kgraph.kernels.gemm import GemmKernel
from kgraph.targets.records import Target

FLOAT_DTYPES = (DType.F16, DType.BF16, DType.F32)
IN_PLACE_INPUTS = ("c", "residual")  # each element is read before the same element of the output is written
_LARGE = 8192  # stands for a symbolic size
_MAX_TILE = 1024

# Output tiles, with their speed relative to the best when every multiprocessor is busy.
_WIDE_TILES = {(128, 256): 1.0, (128, 224): 0.96, (128, 192): 0.92}
_MATRIX_TILES = {(128, 128): 0.78, (128, 64): 0.5, (64, 128): 0.5, (64, 64): 0.35}
_THREAD_TILES = {(128, 128): 1.0, (64, 64): 0.6}
_ROW_BYTES = 128  # of an operand's tile along K: one swizzled line


class Mode(Choice):
    """What a call to rocBLAS or hipBLASLt may also ask for. These steer selection; kgraph's kernels have none."""

    C_EQUALS_D = "c_equals_d"
    POINTER_BATCHED = "pointer_batched"
    XF32 = "xf32"
    FP16_ALT_IMPL = "fp16_alt_impl"
    FP16_ALT_IMPL_ROUND = "fp16_alt_impl_round"
    CU_EFFICIENCY = "cu_efficiency"
    AUTO_METRIC = "auto_metric"
    EXPERIMENTAL_GRID = "experimental_grid"
    EXPERIMENTAL_DTREE = "experimental_dtree"
    GROUPED = "grouped"
    GRADIENT = "gradient"
    AUXILIARY_OUTPUT = "auxiliary_output"
    SPARSE_A = "sparse_a"
    SPARSE_B = "sparse_b"
    SCALE_AB = "scale_ab"
    SCALE_CD = "scale_cd"
    SCALE_ALPHA_VECTOR = "scale_alpha_vector"


@dataclass(frozen=True)
class Gemm:
    """out = activation(alpha * a @ b + beta * c + bias) + residual, where a is m x k and b is k x n.

    `layout` says whether a, b and out are row-major ("r") or column-major ("c"). Sizes may be sympy symbols.
    A leading dimension of None means no gaps. Any types can be described, though not all can be run.
    """

    m: Size
    n: Size
    k: Size
    dtype: DType | str = DType.F16
    layout: str = "rrr"
    _: KW_ONLY
    batch: Size | tuple[Size, ...] = 1
    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: Activation | str | None = None
    residual: bool = False
    out_dtype: DType | str | None = None
    b_dtype: DType | str | None = None  # where b differs from a
    compute_dtype: DType | str | None = None  # of the sums, where that is not `sum_dtype`
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None  # of c and out
    deterministic: bool = False
    workspace_limit: int | None = None  # bytes
    modes: Collection[Mode | str] = ()

    def __post_init__(self) -> None:
        dtype, layout = as_dtype(self.dtype), str(self.layout).lower()
        out_dtype = as_dtype(self.out_dtype or dtype)
        if len(layout) != 3 or set(layout) - set("rc"):
            raise ArgumentError(f"layout is 'r' or 'c' for each of a, b and out, such as 'rcr'; not {self.layout!r}")
        for name, size in (
            ("m", self.m),
            ("n", self.n),
            ("k", self.k),
            *(("batch", size) for size in self.batch_shape),
        ):
            _check_size(name, size)
        if not all(isinstance(value, numbers.Real) for value in (self.alpha, self.beta)):
            raise ArgumentError(f"alpha and beta must be numbers, not {self.alpha!r} and {self.beta!r}")
        activation = None if self.activation is None else Activation(self.activation)
        vars(self).update(dtype=dtype, out_dtype=out_dtype, layout=layout, activation=activation)
        modes = {Mode(mode) for mode in ([self.modes] if isinstance(self.modes, str) else self.modes)}
        vars(self).update(modes=tuple(sorted(modes)))
        for name, usual in (("b_dtype", dtype), ("compute_dtype", sum_dtype(dtype))):
            given = as_dtype(getattr(self, name) or usual)
            vars(self)[name] = None if given is usual else given  # so that equal problems compare equal
        for name, least in (self._packed_leading_dimensions() | {"workspace_limit": 0}).items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, numbers.Integral) or (value < least) in (True,)):
                raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")

    @classmethod
    def from_blas(
        cls,
        trans_a: bool | str,
        trans_b: bool | str,
        m: Size,
        n: Size,
        k: Size,
        batch: Size = 1,
        dtype: DType | str = DType.F16,
        lda: int | None = None,
        ldb: int | None = None,
        ldc: int | None = None,
        beta: float = 0.0,
        **fields: Any,
    ) -> Gemm:
        """A column-major product, as BLAS states it. A transpose is a bool, or the letter N, T or C."""
        layout = _blas_order("trans_a", trans_a) + _blas_order("trans_b", trans_b) + "c"
        return cls(m, n, k, dtype, layout, batch=batch, lda=lda, ldb=ldb, ldc=ldc, beta=beta, **fields)

    @property
    def leading_dimensions(self) -> tuple[Size, ...]:
        """Of a, b and out."""
        return tuple(getattr(self, name) or packed for name, packed in self._packed_leading_dimensions().items())

    def _packed_leading_dimensions(self) -> dict[str, Size]:
        shapes = {"lda": (self.m, self.k), "ldb": (self.k, self.n), "ldc": (self.m, self.n)}
        return {name: shapes[name][order == "r"] for name, order in zip(shapes, self.layout, strict=True)}

    @property
    def batch_shape(self) -> tuple[Size, ...]:
        return self.batch if isinstance(self.batch, tuple) else () if self.batch == 1 else (self.batch,)


def sum_dtype(dtype: DType) -> DType:
    """The type in which products are summed by default: at least 32 bits wide."""
    return dtype if dtype.bits > 32 else ARITHMETIC[dtype.kind]


def _blas_order(name: str, transposed: bool | str) -> str:
    letter = str(transposed).upper()
    if letter not in ("N", "T", "C") and transposed not in (False, True):
        raise ArgumentError(f"{name} must be a bool, or N, T or C; not {transposed!r}")
    return "r" if transposed and letter != "N" else "c"


def check_runnable(problem: Gemm) -> None:
    """Refuse what a Gemm can describe for selection, but kgraph has no kernel for."""
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in FLOAT_DTYPES:
            raise ArgumentError(f"a GEMM cannot be {dtype}; convert the arrays to one of {', '.join(FLOAT_DTYPES)}")
    if problem.b_dtype:
        raise ArgumentError(f"a is {problem.dtype} and b is {problem.b_dtype}; convert one of them")
    if problem.compute_dtype:
        raise ArgumentError(f"kgraph's kernels sum in f32, so compute_dtype cannot be {problem.compute_dtype}")
    if problem.modes:
        raise ArgumentError(f"kgraph's kernels have no mode {', '.join(problem.modes)}; modes are for selection only")


def _check_size(name: str, size: Size) -> None:
    if is_symbolic(size):
        return
    if not isinstance(size, numbers.Integral) or int(size) < 0:
        raise ArgumentError(f"{name} must be an integer of at least 0, or a sympy expression; not {size!r}")
    if int(size) > MAX_AXIS:
        raise LimitError(f"{name} is {size}; an axis may be {MAX_AXIS} long at most")


def _typical(*sizes: Size) -> list[int]:
    return [int(size) if isinstance(size, numbers.Integral) else _LARGE for size in sizes]


def fixed_sizes(problem: Gemm) -> dict[str, int]:
    """The kernel's symbols to which the problem gives a value."""
    sizes = {"M": problem.m, "N": problem.n, "K": problem.k} | {f"B{a}": n for a, n in enumerate(problem.batch_shape)}
    return {name: int(size) for name, size in sizes.items() if isinstance(size, numbers.Integral)}


def dense_storage(problem: Gemm) -> dict[str, Storage]:
    """How the problem's tensors lie in memory if they have no gaps but those of its leading dimensions."""
    (m, n, k), batch = _typical(problem.m, problem.n, problem.k), _typical(*problem.batch_shape)

    def matrix(rows: int, columns: int, order: str, dtype: object, leading: int | None) -> Storage:
        padded = (rows, leading or columns) if order == "r" else (columns, leading or rows)
        *outer, row, column = dense_strides((*batch, *padded))
        strides = (*outer, row, column) if order == "r" else (*outer, column, row)
        return Storage.of((*batch, rows, columns), strides, as_dtype(dtype))

    out = matrix(m, n, problem.layout[2], problem.out_dtype, problem.ldc)
    operands = {
        "a": matrix(m, k, problem.layout[0], problem.dtype, problem.lda),
        "b": matrix(k, n, problem.layout[1], problem.dtype, problem.ldb),
    }
    return operands | {
        "c": out,
        "residual": out,
        "out": out,
        "bias": Storage.of((n,), (1,), as_dtype(problem.out_dtype)),
    }


def choose_kernel(
    problem: Gemm, storage: Mapping[str, Storage], target: Target, tile: Sequence[int] | None = None
) -> tuple[GemmKernel, str]:
    """The kernel, and the reason for its tile."""
    check_runnable(problem)
    if tile is None:
        tile, reason = _choose_tile(problem, storage, target)
    elif not (
        isinstance(tile, Sequence) and len(tile) == 3 and all(isinstance(n, int) and 0 < n <= _MAX_TILE for n in tile)
    ):
        raise ArgumentError(f"tile must be three ints from 1 to {_MAX_TILE}, such as (128, 128, 64); not {tile!r}")
    else:
        reason = "as asked"
    terms = {"alpha": problem.alpha != 1, "c": problem.beta != 0, "bias": problem.bias, "residual": problem.residual}
    extras = frozenset(name for name, present in terms.items() if present)
    activation = None if problem.activation is None else Activation(problem.activation)
    dtypes, sides = (as_dtype(problem.dtype), as_dtype(problem.out_dtype)), (tile[0], tile[1], tile[2])
    kernel = GemmKernel(*dtypes, sides, len(problem.batch_shape), extras, activation)
    return kernel, f"tile {' x '.join(map(str, tile))}: {reason}"


def _choose_tile(problem: Gemm, storage: Mapping[str, Storage], target: Target) -> tuple[tuple[int, int, int], str]:
    """The tile that finishes soonest, counting whole rounds of workgroups."""
    dtype, (m, n) = as_dtype(problem.dtype), _typical(problem.m, problem.n)
    on_matrix_units = any(instruction.dtype is dtype for instruction in target.instructions.values())
    speeds = dict(_MATRIX_TILES if on_matrix_units else _THREAD_TILES)
    tensors = ["a", "b", "out", *["c"] * bool(problem.beta), *["residual"] * problem.residual]
    engine = target.copy_engine
    if on_matrix_units and engine and all(storage[name].alignment >= engine.alignment for name in tensors):
        speeds |= _WIDE_TILES  # these have no registers to spare for unaligned tiles to pass through
    if problem.beta and problem.residual:
        speeds.pop((128, 256), None)  # nor has the widest for two more tiles in its epilogue

    def tiles(tile: tuple[int, int]) -> int:
        return math.prod(_typical(*problem.batch_shape)) * tile_count(m, tile[0]) * tile_count(n, tile[1])

    def rounds(tile: tuple[int, int]) -> int:
        return max(1, tile_count(tiles(tile), target.multiprocessors))

    best = min(speeds, key=lambda tile: rounds(tile) * math.prod(tile) / speeds[tile])
    reason = f"the soonest done of {len(speeds)}, with {tiles(best)} tiles in {rounds(best)} round(s) of workgroups"
    return (*best, _ROW_BYTES // dtype.bytes), reason
