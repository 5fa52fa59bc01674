"""All that tuning knows about GEMM: its candidates, tensors, reference, features and library rows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from kgraph.dtypes import DType, as_dtype
from kgraph.errors import ArgumentError, FormatError
from kgraph.graph.parameters import WIDEST_ACCESS, dense_strides
from kgraph.graph.sizes import is_symbolic
from kgraph.planning import selection
from kgraph.planning.csv_rows import positive_integer, read_rows
from kgraph.planning.features import GemmFeatureEngine
from kgraph.planning.gemm import Gemm
from kgraph.planning.gemm.choice import Wishes
from kgraph.planning.gemm.planner import plan_gemm
from kgraph.planning.gemm.problem import check_runnable
from kgraph.planning.gemm.space import Space, candidates
from kgraph.planning.plan import Plan
from kgraph.planning.selection.predicates import Field, Same
from kgraph.planning.selection.query import Query
from kgraph.planning.tuning.database import File, Hardware, Trial
from kgraph.planning.tuning.operands import Case, Operand, side_by_side
from kgraph.targets import get_target

_ROWS, _COLUMNS = 6, 16  # that are checked, in the first and the last product of a batch
_SUM_ERROR = {8: 5e-2, 16: 2e-3, 32: 1e-4}  # by the operands' bits: matrix units truncate as they add
_KIND = ("operation", "transposed", "a_type", "b_type", "out_type", "high_precision_accumulate", "variant")
_EPILOGUE = ("alpha", "beta", "bias", "activation", "residual", "scaled", "deterministic")
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def read_shapes(path: File, dtype: str = "bf16", layout: str = "rcr", batch: int = 1) -> list[Gemm]:
    """A CSV file with the columns m, n and k. The other arguments stand in for absent columns and empty cells."""
    defaults: dict[str, Any] = {"dtype": dtype, "layout": layout, "batch": batch}

    def value(key: str, cell: str, _: bool) -> Any:
        if not cell and key in defaults:
            return defaults[key]
        return cell if key in ("dtype", "layout") else positive_integer(key, cell)

    problems = read_rows(path, ("m", "n", "k", *defaults), (), value, lambda values: Gemm(**defaults | values))
    if not problems:
        raise FormatError(f"{path} has a header, but no shapes")
    return problems


def tunable(problem: Any) -> Gemm:
    if not isinstance(problem, Gemm):
        raise ArgumentError(f"tuning takes kg.Gemm problems, not {type(problem).__name__}")
    if any(is_symbolic(size) or not size for size in (problem.m, problem.n, problem.k, *problem.batch_shape)):
        raise ArgumentError(f"tuning needs sizes that are positive numbers, unlike {describe(problem)}")
    check_runnable(problem)
    return problem


def shape(problem: Gemm) -> tuple[int, ...]:
    return int(problem.m), int(problem.n), int(problem.k)


def describe(problem: Gemm) -> str:
    sizes = " x ".join(map(str, (*problem.batch_shape, problem.m, problem.n, problem.k)))
    return f"{sizes} {problem.dtype} {problem.layout}"


def space(problem: Gemm, hardware: Hardware) -> Space:
    return candidates(problem, hardware.target)


def plan(problem: Gemm, kernel: str, hardware: Hardware) -> Plan:
    return plan_gemm(problem, get_target(hardware.target), Wishes(id=kernel))


def kernel_name(kernel: str) -> str:
    """An id without its split: every split above 1 has the same binaries."""
    return kernel.partition("+")[0]


def binary_of(problem: Gemm, kernel: str) -> Hashable:
    """Trials that agree in this mostly run the same binaries."""
    alignments = [
        math.gcd(int(size) * as_dtype(problem.dtype).bytes, WIDEST_ACCESS) for size in problem.leading_dimensions
    ]
    anywhere = replace(problem, m=1, n=1, k=1, batch=(2,) * len(problem.batch_shape), lda=None, ldb=None, ldc=None)
    return kernel_name(kernel), kernel.endswith("+1"), anywhere, *alignments


def traits(space: Space) -> np.ndarray:
    """A row for each candidate, of the choices that a sample should spread across."""
    columns = space.columns
    tile = columns["tile_m"].astype(np.int64) * 2**16 + columns["tile_n"]
    others = ("tile_m", "tile_n", "tile_k", "stages", "split_k", "streamed", "swapped")
    return np.stack([tile, *(columns[name] for name in others)], axis=1)


@lru_cache(1024)
def case(problem: Gemm) -> Case:
    (m, n, k), batch = shape(problem), tuple(map(int, problem.batch_shape))
    dtypes = as_dtype(problem.dtype), as_dtype(problem.b_dtype or problem.dtype), as_dtype(problem.out_dtype)

    def matrix(which: int, rows: int, columns: int) -> Operand:
        step = 1 if problem.layout[which] == "r" else -1
        strides = dense_strides((*batch, (rows, columns)[::step][0], int(problem.leading_dimensions[which])))
        return Operand(dtypes[which], (*batch, rows, columns), (*strides[:-2], *strides[-2:][::step]))

    out = matrix(2, m, n)
    terms = {"c": problem.beta and out, "residual": problem.residual and out}
    terms["bias"] = problem.bias and Operand(out.dtype, (n,), (1,))
    for name, length in (("scale_a", m), ("scale_b", n)):
        terms[name] = problem.scaled and Operand(DType.F32, (length,), (1,))
    inputs = side_by_side({"a": matrix(0, m, k), "b": matrix(1, k, n)} | {name: x for name, x in terms.items() if x})
    corners = sorted({tuple(0 for _ in batch), tuple(size - 1 for size in batch)})
    return Case(inputs, out, *map(np.vstack, zip(*(_sample(problem, inputs, out, at) for at in corners), strict=True)))


def _sample(problem: Gemm, inputs: Mapping[str, Operand], out: Operand, at: tuple[int, ...]) -> list[np.ndarray]:
    """The places, float64 values and tolerances of a grid of one product's elements, with its edges."""
    (m, n, k), step, generator = shape(problem), 1 if problem.layout[2] == "r" else -1, np.random.default_rng(0)
    rows, columns = (
        np.unique([0, size - 1, *generator.integers(size, size=count - 2)])
        for size, count in zip((m, n), (_ROWS, _COLUMNS)[::step], strict=True)
    )
    rows, depth = rows[:, None], np.arange(k)
    a, b = inputs["a"].values(*at, rows, depth), inputs["b"].values(*at, depth[:, None], columns)

    def term(name: str, *indices: Any) -> Any:
        return inputs[name].values(*indices) if name in inputs else 0

    scale = problem.alpha * (term("scale_a", rows) * term("scale_b", columns) if problem.scaled else 1)
    y = scale * (a @ b) + problem.beta * term("c", *at, rows, columns) + term("bias", columns)
    magnitude = abs(scale) * np.sqrt(a**2 @ b**2) + abs(y) + 1
    y = _ACTIVATIONS[problem.activation](y) + term("residual", *at, rows, columns)
    tolerance = _SUM_ERROR[inputs["a"].dtype.bits] * magnitude + float(ml_dtypes.finfo(out.dtype.numpy).eps) * abs(y)
    return [grid if step == 1 else grid.T for grid in (out.places(*at, rows, columns), y, tolerance)]


def features(problem: Gemm, space: Space, hardware: Hardware) -> dict[str, np.ndarray]:
    """The engine's 72, the space's own columns, and a few of their ratios."""
    own, (m, n, k) = {name: np.asarray(column, np.float64) for name, column in space.columns.items()}, shape(problem)
    tile_m, tile_n = (own["tile_m"], own["tile_n"])[:: 1 if problem.layout[2] == "r" else -1]  # as the engine sees it
    engine = GemmFeatureEngine(hardware.multiprocessors, get_target(hardware.target).shared_bytes)
    table = {"m": m, "n": n, "k": k, "dtype": problem.dtype, "layout": problem.layout, "persistent": own["resident"]}
    table |= {"tile_m": tile_m, "tile_n": tile_n, "tile_k": own["tile_k"], "split_k": own["split_k"]}
    derived = {
        "batch": np.full(len(space), float(math.prod(problem.batch_shape))),
        "steps_in_k": np.ceil(k / own["tile_k"] / np.maximum(own["split_k"], 1)),
        "seconds_over_best": own["seconds"] / own["seconds"].min(),
    }
    return own | dict(zip(engine.feature_names, engine.extract_batch(table).T, strict=True)) | derived


def table(best: Mapping[Gemm, Trial]) -> selection.Library:
    """Each kernel is for its own problem alone: another epilogue, alignment or workspace could make it illegal."""
    groups: dict[Hashable, tuple[Any, list[selection.Row]]] = {}
    for problem, trial in best.items():
        query = Query(problem)
        allowance = Field("workspace_per_element", ">=", min(query.workspace_per_element, 2**62))
        solution = selection.Solution(trial.kernel, {}, Same(problem, "lda", "ldb", "ldc") & allowance)
        row = selection.Row.of(problem, solution, query.flops / trial.seconds / 1e12)
        kind = replace(problem, m=1, n=1, k=1, batch=1)
        groups.setdefault(kind, (Same(problem, *_KIND, *_EPILOGUE), []))[1].append(row)
    return selection.ProblemRows([(kind, selection.MatchingTable(rows, "equality")) for kind, rows in groups.values()])
