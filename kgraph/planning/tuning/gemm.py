"""What tuning knows about GEMM: its tensors, its reference and its library rows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from kgraph.dtypes import DType, as_dtype
from kgraph.errors import FormatError
from kgraph.graph.parameters import WIDEST_ACCESS, dense_strides
from kgraph.planning import selection
from kgraph.planning.csv_rows import positive_integer, read_rows
from kgraph.planning.gemm import Gemm
from kgraph.planning.gemm.problem import check_runnable
from kgraph.planning.selection.predicates import Field, Same
from kgraph.planning.selection.query import Query
from kgraph.planning.tuning.database import File, Trial
from kgraph.planning.tuning.operands import SUM_ERROR, Case, Operand, side_by_side

USUAL: dict[str, Any] = {"dtype": "bf16", "layout": "rcr"}
_ROWS, _COLUMNS = 6, 16  # that are checked, in the first and the last product of a batch
_KIND = ("operation", "transposed", "a_type", "b_type", "out_type", "high_precision_accumulate", "variant")
_EPILOGUE = ("alpha", "beta", "bias", "activation", "residual", "scaled", "deterministic")
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def read_shapes(path: File, dtype: str = USUAL["dtype"], layout: str = USUAL["layout"], batch: int = 1) -> list[Gemm]:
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


def as_gemm(problem: Gemm) -> Gemm:
    check_runnable(problem)
    return problem


def describe(problem: Gemm) -> str:
    sizes = " x ".join(map(str, (*problem.batch_shape, problem.m, problem.n, problem.k)))
    return f"{sizes} {problem.dtype} {problem.layout}"


def kind(problem: Gemm) -> Hashable:
    """Problems that agree in this mostly share their binaries."""
    alignments = [
        math.gcd(int(size) * as_dtype(problem.dtype).bytes, WIDEST_ACCESS) for size in problem.leading_dimensions
    ]
    anywhere = replace(problem, m=1, n=1, k=1, batch=(2,) * len(problem.batch_shape), lda=None, ldb=None, ldc=None)
    return anywhere, *alignments


@lru_cache(1024)
def case(problem: Gemm) -> Case:
    (m, n, k), batch = (problem.m, problem.n, problem.k), tuple(map(int, problem.batch_shape))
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
    places, expected, tolerance = map(
        np.vstack, zip(*(_sample(problem, inputs, out, at) for at in corners), strict=True)
    )
    return Case(inputs, out, places, expected, tolerance)


def _sample(problem: Gemm, inputs: Mapping[str, Operand], out: Operand, at: tuple[int, ...]) -> list[np.ndarray]:
    """The places, float64 values and tolerances of a grid of one product's elements, with its edges."""
    (m, n, k), generator = (problem.m, problem.n, problem.k), np.random.default_rng(0)
    step = 1 if problem.layout[2] == "r" else -1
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
    tolerance = SUM_ERROR[inputs["a"].dtype.bits] * magnitude + float(ml_dtypes.finfo(out.dtype.numpy).eps) * abs(y)
    return [grid if step == 1 else grid.T for grid in (out.places(*at, rows, columns), y, tolerance)]


def table(best: Mapping[Gemm, Trial]) -> selection.ProblemRows:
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
