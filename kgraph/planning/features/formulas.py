"""The 72 features, written once for numbers and for columns alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kgraph.planning.features.inputs import CATEGORIES, FLAGS, NO_PIPELINE

COMPV4_LDS = 32768  # bytes, whatever the hardware
_COMPV4 = CATEGORIES["pipeline"].index("compv4")
_ROW_MAJOR_LAYOUTS = 4
_AXES = "mnk"
_HARDWARE = ("shader_engines", "max_clock_mhz", "max_waves_per_cu", "wavefront_size", "lds_capacity")
_CACHES = ("l1_cache_kb", "l2_cache_kb", "l3_cache_kb", "num_xcd")
Features = Iterator[tuple[str, Any]]


def features(given: Mapping[str, Any], hardware: Mapping[str, float]) -> Features:
    """Each name with its value, in order. Sizes are float64, since M * N * K can pass 2^63."""
    transposed = given["layout"] >= _ROW_MAJOR_LAYOUTS
    sizes = [given[axis] for axis in _AXES]
    if transposed.any():
        sizes[:2] = np.where(transposed, sizes[1], sizes[0]), np.where(transposed, sizes[0], sizes[1])
    tiles = [given[f"tile_{axis}"] for axis in _AXES]
    yield from _problem(sizes, given)
    yield "layout", given["layout"] - _ROW_MAJOR_LAYOUTS * transposed
    yield from _kernel(tiles, given, hardware)
    yield from _tiling(sizes, tiles, given, hardware)
    yield from ((f"hw_{name}", hardware[name]) for name in ("num_cus", "simds_per_cu"))
    yield "hw_total_simds", hardware["num_cus"] * hardware["simds_per_cu"]
    yield from ((f"hw_{name}", hardware[name]) for name in _HARDWARE + _CACHES)


def _positive(value: Any) -> Any:
    return np.maximum(value, 1.0)


def _each(pattern: str, values: Any) -> Features:
    return ((pattern.format(axis=a, AXIS=a.upper()), value) for a, value in zip(_AXES, values, strict=True))


def _problem(sizes: list[Any], given: Mapping[str, Any]) -> Features:
    (m, n, k), divisors = sizes, [_positive(size) for size in sizes]
    area = m * n
    volume = area * k
    yield from _each("{AXIS}", sizes)
    yield "split_k", given["split_k"]
    yield from _each("log2_{AXIS}", map(np.log2, divisors))
    yield "log2_MNK", np.log2(_positive(volume))
    yield "arithmetic_intensity", 2 * volume / _positive(((m + n) * k + area) * given["dtype"])
    yield "aspect_ratio_mn", m / divisors[1]
    yield "aspect_ratio_mk", m / divisors[2]
    yield "aspect_ratio_nk", n / divisors[2]


def _kernel(tiles: list[Any], given: Mapping[str, Any], hardware: Mapping[str, float]) -> Features:
    tile_m, tile_n, tile_k = tiles
    for part in ("tile", "warp", "warp_tile"):
        yield from ((f"{part}_{axis}", given[f"{part}_{axis}"]) for axis in _AXES)
    yield "pipeline", np.where(given["pipeline"] == NO_PIPELINE, _COMPV4, given["pipeline"])
    yield from ((name, given[name]) for name in ("scheduler", "epilogue", *FLAGS))
    yield "num_warps", given["warp_m"] * given["warp_n"] * given["warp_k"]
    yield "tile_volume", (area := tile_m * tile_n) * tile_k
    yield "tile_mn", area
    yield "lds_usage_estimate", (lds := (tile_m + tile_n) * tile_k * given["dtype"])
    yield "lds_usage_ratio", lds / np.where(given["pipeline"] == _COMPV4, COMPV4_LDS, max(hardware["lds_capacity"], 1))


def _tiling(sizes: list[Any], tiles: list[Any], given: Mapping[str, Any], hardware: Mapping[str, float]) -> Features:
    ratios, counts, fills, small, ragged = zip(*map(_axis, sizes, tiles), strict=True)
    padded = [needs & (given[f"pad_{axis}"] != 0) for axis, needs in zip(_AXES, ragged, strict=True)]
    missing = [needs ^ has for needs, has in zip(ragged, padded, strict=True)]
    yield from _each("num_tiles_{axis}", counts)
    yield "total_output_tiles", (output_tiles := counts[0] * counts[1])
    yield from _each("tile_eff_{axis}", fills)
    yield "overall_tile_efficiency", fills[0] * fills[1] * fills[2]
    yield "cu_utilization", output_tiles / max(hardware["num_cus"], 1)
    yield from _each("ratio_{AXIS}_to_tile_{axis}", ratios)
    yield from _each("problem_smaller_than_tile_{axis}", small)
    yield "any_dim_too_small", small[0] | small[1] | small[2]
    yield from _each("needs_padding_{axis}", ragged)
    yield from _each("has_padding_when_needed_{axis}", padded)
    yield from _each("missing_required_padding_{axis}", missing)
    yield "missing_any_required_padding", missing[0] | missing[1] | missing[2]


def _axis(size: Any, tile: Any) -> tuple[Any, ...]:
    step = _positive(tile)
    ratio = size / step
    count = np.ceil(ratio)
    spare = count * step - size  # in the last tile; several times faster than a remainder of floats
    return ratio, count, (step - spare) / step, size < tile, spare > 0
