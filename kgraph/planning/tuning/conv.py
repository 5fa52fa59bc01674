"""What tuning knows about convolution: its tensors and its reference."""

from __future__ import annotations

from functools import lru_cache

import ml_dtypes
import numpy as np

from kgraph.planning.conv import Conv
from kgraph.planning.conv.planner import NAMES
from kgraph.planning.conv.reference import sampled_places, terms
from kgraph.planning.tuning.operands import SUM_ERROR, Case, Operand, side_by_side

_CHECKED = 12


@lru_cache(1024)
def case(problem: Conv) -> Case:
    names = dict(zip("xwy", NAMES[problem.direction], strict=True))
    tensors = {names[key]: Operand(problem.dtype, problem.shapes[key], problem.strides[key]) for key in names}
    out = tensors.pop(result := names.pop(problem.result))
    has_bias = problem.bias and problem.result == "y"
    inputs = side_by_side(tensors | ({"bias": Operand(problem.dtype, (problem.k,), (1,))} if has_bias else {}))
    places = sampled_places(out.shape, _CHECKED)
    products = [terms(problem, {key: inputs[name].values for key, name in names.items()}, place) for place in places]
    expected = np.array([each.sum() for each in products]) + (inputs["bias"].values(places[:, 1]) if has_bias else 0)
    magnitude = np.array([np.linalg.norm(each) for each in products]) + abs(expected) + 1
    tolerance = SUM_ERROR[problem.dtype.bits] * magnitude + float(ml_dtypes.finfo(problem.dtype.numpy).eps) * abs(
        expected
    )
    return Case(inputs, out, out.places(*places.T)[:, None], expected[:, None], tolerance[:, None], result)
