"""CSV files of the GEMMs to tune."""

from __future__ import annotations

from typing import Any

from kgraph.errors import FormatError
from kgraph.planning.csv_rows import positive_integer, read_rows
from kgraph.planning.gemm import Gemm
from kgraph.planning.tuning.database import File

USUAL: dict[str, Any] = {"dtype": "bf16", "layout": "rcr"}


def read_shapes(
    path: File, *, dtype: str = USUAL["dtype"], layout: str = USUAL["layout"], batch: int = 1
) -> list[Gemm]:
    """Read GEMMs from a CSV file with the columns m, n and k. The options stand in for absent columns and cells."""
    defaults: dict[str, Any] = {"dtype": dtype, "layout": layout, "batch": batch}

    def value(key: str, cell: str, _: bool) -> Any:
        if not cell and key in defaults:
            return defaults[key]
        return cell if key in ("dtype", "layout") else positive_integer(key, cell)

    problems = read_rows(path, ("m", "n", "k", *defaults), (), value, lambda values: Gemm(**defaults | values))
    if not problems:
        raise FormatError(f"{path} has a header, but no shapes")
    return problems
