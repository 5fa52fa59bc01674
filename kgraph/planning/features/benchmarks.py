"""Composable Kernel's GEMM benchmark results, as CSV."""

from __future__ import annotations

import math
import re
from os import PathLike
from typing import Any

from kgraph.errors import FormatError
from kgraph.planning.csv_rows import positive_integer, read_rows
from kgraph.planning.features.inputs import DEFAULTS, FLAGS, NAMED, SIZES, TRUTHS, encode

_SPEEDS = ("tflops", "avg_time_ms")
_COLUMNS = (*DEFAULTS, *_SPEEDS, "is_valid")
_REQUIRED = [*((key,) for key in DEFAULTS if key != "split_k"), _SPEEDS]


def read_ck_benchmarks(path: str | PathLike[str]) -> list[dict[str, Any]]:
    """Read a CSV file of Composable Kernel's runs: a record each, of the engine's inputs, `is_valid` and the speed.

    The speed is under `tflops` and `seconds`, which are None for a run that failed. Other columns are ignored.
    """
    return read_rows(path, _COLUMNS, _REQUIRED, _value, _record)


def _record(values: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"split_k": 1, "is_valid": True} | values
    teraflop, milliseconds = 2e-12 * math.prod(record[key] for key in SIZES), record.pop("avg_time_ms")
    # The time has two decimals, and so is 0 for small products; the rate is the better figure.
    seconds = teraflop / record["tflops"] if record["tflops"] else (milliseconds or 0) / 1e3
    if not (record["is_valid"] and seconds):
        return record | {"is_valid": False, "tflops": None, "seconds": None}
    return record | {"tflops": record["tflops"] or teraflop / seconds, "seconds": seconds}


def _value(key: str, cell: str, decimal_comma: bool) -> Any:
    if key in NAMED:
        encode(key, cell)
        return cell
    if key in (*FLAGS, "is_valid"):
        if cell not in TRUTHS:
            raise FormatError(f"{key} must be true or false, not {cell!r}")
        return bool(TRUTHS[cell])
    if key in _SPEEDS:
        if cell in ("", "nan", "n/a", "na", "null"):
            return None
        number = cell.replace(",", ".") if decimal_comma else cell
        if not re.fullmatch(r"\+?([0-9]{1,19}\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?", number):
            raise FormatError(f"{key} must be a number of at least 0, not {cell!r}")
        return float(number)
    return positive_integer(key, cell)
