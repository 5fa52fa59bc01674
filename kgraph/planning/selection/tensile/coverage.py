"""How well a solution's tiles fit a problem and a GPU."""

from __future__ import annotations

from typing import NamedTuple

from kgraph.graph.sizes import tile_count
from kgraph.planning.selection.query import Query
from kgraph.planning.selection.solution import Solution


class Coverage(NamedTuple):
    """Rounds assume one workgroup on each CU at a time. Stream-K has none: it shares the work out evenly."""

    tile: tuple[int, int, int]
    tiles: int
    tile_waste: float  # the share of the tiles' area that lies outside the output
    splits: int
    workgroups: int | None
    rounds: int | None
    last_round_fill: float | None


def coverage(solution: Solution, query: Query) -> Coverage | None:
    """None where the solution states no tile, or the output is empty."""
    get = solution.settings.get
    tile_m, tile_n, splits = get("MacroTile0"), get("MacroTile1"), max(get("GlobalSplitU", 1), 1)
    if not (tile_m and tile_n and query.output_elements):
        return None
    tiles = tile_count(query.m, tile_m) * tile_count(query.n, tile_n) * query.batch
    tiling = (tile_m, tile_n, get("DepthU", 0)), tiles, 1 - query.output_elements / (tiles * tile_m * tile_n), splits
    if get("StreamK") or not query.cu_count:
        return Coverage(*tiling, None, None, None)
    workgroups = tiles * splits
    fill = (workgroups % query.cu_count or query.cu_count) / query.cu_count
    return Coverage(*tiling, workgroups, tile_count(workgroups, query.cu_count), fill)
