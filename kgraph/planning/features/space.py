"""Composable Kernel's space of GEMM configurations."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgraph.errors import ArgumentError
from kgraph.planning.features.formulas import COMPV4_LDS
from kgraph.planning.features.inputs import CATEGORIES, FLAGS, KERNEL_DEFAULTS

SPACE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tile_m", "tile_n"), (32, 64, 128, 192, 256)),
    "tile_k": (32, 64, 128, 256),
    **dict.fromkeys(("warp_m", "warp_n"), (1, 2, 4)),
    "warp_k": (1,),
    **dict.fromkeys(("warp_tile_m", "warp_tile_n"), (4, 16, 32, 64)),
    "warp_tile_k": (8, 16, 32, 64, 128),
    "pipeline": CATEGORIES["pipeline"][:5],
    "scheduler": CATEGORIES["scheduler"],
    "epilogue": CATEGORIES["epilogue"],
    **dict.fromkeys(FLAGS, (True, False)),
}


def is_valid(config: Mapping[str, Any], lds_capacity: float) -> bool:
    if any(config[key] not in values for key, values in SPACE.items() if key in config):
        return False
    full = KERNEL_DEFAULTS | dict(config)
    limit = COMPV4_LDS if full["pipeline"] == "compv4" else lds_capacity
    fits = (full["tile_m"] + full["tile_n"]) * full["tile_k"] <= limit
    return bool(fits and full["warp_m"] * full["warp_n"] * full["warp_k"] in (2, 4, 8))


def snapped(key: str, value: Any) -> Any:
    values = SPACE[key]
    if key in CATEGORIES:
        return value if value in values else values[0]
    if not isinstance(value, numbers.Real | np.bool_) or math.isnan(value):
        raise ArgumentError(f"{key} must be a number, not {value!r}")
    within = min(max(float(value), min(values)), max(values))
    return min(values, key=lambda listed: abs(listed - within))
