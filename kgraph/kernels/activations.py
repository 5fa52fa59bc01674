"""Activation functions, on tiles."""

from __future__ import annotations

import math

from kgraph import lang
from kgraph.graph.dims import Choice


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
                return 0.5 * x * (1 + lang.erf(x * math.sqrt(0.5)))
            case Activation.GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
                return x / (1 + lang.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
