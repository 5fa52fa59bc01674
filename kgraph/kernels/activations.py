"""Activation functions, on tiles."""

from __future__ import annotations

import math

from kgraph import lang
from kgraph.graph.dims import Choice

# GELU is relu(x) - |x| Q(|x|), where Q is the normal distribution's tail. This minimax polynomial for log2(Q), highest
# power first, gives it to within 1e-7, as erf does in f32, for half the work.
_LOG2_TAIL = (2.90410704e-05, -0.000732308716, 0.00795372988, -0.0532050085, -0.458934912, -1.15114491, -0.9999991)
_FARTHEST = 6.0


class Activation(Choice):
    RELU = "relu"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"

    def __call__(self, x: lang.Value) -> lang.Value:
        match self:
            case Activation.RELU:
                return lang.where(x < 0, 0, x)  # unlike a maximum, this keeps NaN
            case Activation.SILU:
                return x / (1 + lang.exp(-x))
            case Activation.GELU:
                distance = lang.minimum(abs(x), _FARTHEST)
                exponent = distance * _LOG2_TAIL[0]
                for coefficient in _LOG2_TAIL[1:-1]:
                    exponent = (exponent + coefficient) * distance
                return Activation.RELU(x) - distance * lang.exp2(exponent + _LOG2_TAIL[-1])
            case Activation.GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
                return x / (1 + lang.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
