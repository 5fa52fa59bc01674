"""The engine's inputs: their names, their defaults, and the number that stands for each value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgraph.dtypes import as_dtype
from kgraph.errors import ArgumentError
from kgraph.planning.gemm import Gemm

SIZES = ("m", "n", "k")
FLAGS = ("pad_m", "pad_n", "pad_k", "persistent")
# A category's code is its position. The last four layouts are the transposes of the first four.
CATEGORIES = {
    "layout": ("rcr", "rrr", "crr", "ccr", "rcc", "ccc", "crc", "rrc"),
    "pipeline": ("compv3", "compv4", "compv5", "mem", "preshufflev2", "basic_v1", "compv6"),
    "scheduler": ("intrawave", "interwave"),
    "epilogue": ("default", "cshuffle"),
}
NO_PIPELINE = -1  # is encoded as compv4, but without compv4's limit on LDS
PROBLEM_DEFAULTS: dict[str, Any] = {"m": 0, "n": 0, "k": 0, "split_k": 1, "dtype": "fp8", "layout": "rcr"}
KERNEL_DEFAULTS: dict[str, Any] = {
    **{"tile_m": 128, "tile_n": 128, "tile_k": 64, "warp_m": 2, "warp_n": 2, "warp_k": 1},
    **{"warp_tile_m": 32, "warp_tile_n": 32, "warp_tile_k": 16},
    **{"pipeline": None, "scheduler": "intrawave", "epilogue": "cshuffle"},
    **dict.fromkeys(FLAGS, False),
}
DEFAULTS = PROBLEM_DEFAULTS | KERNEL_DEFAULTS
NAMED = ("dtype", *CATEGORIES)
LARGEST = 2.0**64
TRUTHS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value)) or str(value) == "<NA>"


def encode(key: str, value: Any) -> float:
    """A size itself, a flag's 1 or 0, a category's code, or a dtype's bytes."""
    if _is_null(value):
        if key in SIZES:
            raise ArgumentError(f"{key} has no value")
        return NO_PIPELINE if key == "pipeline" else encode(key, DEFAULTS[key])
    name = str(value).strip().lower()
    if key == "dtype":
        try:
            return 0.5 if name in ("int4", "i4") else as_dtype(value).bits / 8
        except ArgumentError:
            raise ArgumentError(
                f"unknown dtype {value!r}; choose from fp32, fp16, bf16, fp8, bf8, int8, int4"
            ) from None
    if key in CATEGORIES:
        if name not in CATEGORIES[key]:
            raise ArgumentError(f"unknown {key} {value!r}; choose from {', '.join(CATEGORIES[key])}")
        return CATEGORIES[key].index(name)
    if key in FLAGS and name in TRUTHS:
        return TRUTHS[name]
    is_number = isinstance(value, numbers.Real | np.bool_)
    if not (is_number and (0 if key in SIZES else -LARGEST) <= value <= LARGEST):
        wanted = "true or false" if key in FLAGS else "a number from 0 to 2^64" if key in SIZES else "a number"
        raise ArgumentError(f"{key} must be {wanted}, not {value!r}")
    return float(bool(value) if key in FLAGS else value)


def record_columns(problem: Gemm | Mapping[str, Any], kernel: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(problem, Gemm):
        problem = vars(problem)
    if not (hasattr(problem, "get") and hasattr(kernel, "get")):
        raise ArgumentError("extract takes a problem (a kg.Gemm or a mapping) and a kernel (a mapping)")
    values = {key: problem.get(key, problem.get(key.upper(), default)) for key, default in PROBLEM_DEFAULTS.items()}
    values["split_k"] = problem.get("split_k", kernel.get("split_k"))  # a kg.Gemm has none
    values |= {key: kernel.get(key) for key in KERNEL_DEFAULTS}
    return {key: np.float64(encode(key, value)) for key, value in values.items()}
