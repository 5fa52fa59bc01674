"""The tensors of a GEMM or a convolution, with a sample of its answer in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kgraph.dtypes import DType, as_dtype
from kgraph.graph.parameters import dense_strides
from kgraph.planning.conv import Conv
from kgraph.planning.conv.reference import sampled_places, terms
from kgraph.planning.conv.workload import NAMES
from kgraph.planning.gemm import Gemm
from kgraph.planning.tuning.operands import Operand, side_by_side

_ROWS, _COLUMNS = 6, 16  # that are checked, in the first and the last product of a batch
_CONV_ELEMENTS = 12
_SUM_ERROR = {8: 5e-2, 16: 2e-3, 32: 1e-4}  # by the operands' bits: matrix units truncate as they add
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


class Case(NamedTuple):
    """A problem's tensors, and a sample of its answer. The places in each row of `places` lie close together."""

    inputs: dict[str, Operand]
    out: Operand
    places: np.ndarray
    expected: np.ndarray
    tolerance: np.ndarray
    name: str = "out"  # of the output


def of_gemm(problem: Gemm) -> Case:
    (m, n, k), batch = (problem.m, problem.n, problem.k), tuple(map(int, problem.batch_shape))
    dtypes = as_dtype(problem.dtype), as_dtype(problem.b_dtype or problem.dtype), as_dtype(problem.out_dtype)

    def matrix(which: int, rows: int, columns: int) -> Operand:
        step = 1 if problem.layout[which] == "r" else -1
        strides = dense_strides((*batch, (rows, columns)[::step][0], int(problem.leading_dimensions[which])))
        return Operand(dtypes[which], (*batch, rows, columns), (*strides[:-2], *strides[-2:][::step]))

    out = matrix(2, m, n)
    extras = {"c": problem.beta and out, "residual": problem.residual and out}
    extras["bias"] = problem.bias and Operand(out.dtype, (n,), (1,))
    for name, length in (("scale_a", m), ("scale_b", n)):
        extras[name] = problem.scaled and Operand(DType.F32, (length,), (1,))
    inputs = side_by_side({"a": matrix(0, m, k), "b": matrix(1, k, n)} | {name: x for name, x in extras.items() if x})
    corners = sorted({tuple(0 for _ in batch), tuple(size - 1 for size in batch)})
    samples = [_sample(problem, inputs, out, at) for at in corners]
    places, expected, tolerance = map(np.vstack, zip(*samples, strict=True))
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
    tolerance = _tolerance(inputs["a"].dtype, magnitude, out.dtype, y)
    return [grid if step == 1 else grid.T for grid in (out.places(*at, rows, columns), y, tolerance)]


def of_conv(problem: Conv) -> Case:
    names = dict(zip("xwy", NAMES[problem.direction], strict=True))
    tensors = {names[key]: Operand(problem.dtype, problem.shapes[key], problem.strides[key]) for key in names}
    out = tensors.pop(result := names.pop(problem.result))
    has_bias = problem.bias and problem.result == "y"
    inputs = side_by_side(tensors | ({"bias": Operand(problem.dtype, (problem.k,), (1,))} if has_bias else {}))
    places = sampled_places(out.shape, _CONV_ELEMENTS)
    products = [terms(problem, {key: inputs[name].values for key, name in names.items()}, place) for place in places]
    expected = np.array([each.sum() for each in products]) + (inputs["bias"].values(places[:, 1]) if has_bias else 0)
    magnitude = np.array([np.linalg.norm(each) for each in products]) + abs(expected) + 1
    tolerance = _tolerance(problem.dtype, magnitude, problem.dtype, expected)
    return Case(inputs, out, out.places(*places.T)[:, None], expected[:, None], tolerance[:, None], result)


def _tolerance(operands: DType, magnitude: np.ndarray, stored: DType, expected: np.ndarray) -> np.ndarray:
    """The error of summing terms of this magnitude, and then of rounding the result."""
    return _SUM_ERROR[operands.bits] * magnitude + float(ml_dtypes.finfo(stored.numpy).eps) * abs(expected)
