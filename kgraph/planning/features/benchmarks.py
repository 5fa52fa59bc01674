"""Composable Kernel's GEMM benchmark results, as CSV."""

from __future__ import annotations

import csv
import io
import math
import re
from os import PathLike
from pathlib import Path
from typing import Any

from kgraph.errors import FormatError, KGraphError
from kgraph.planning.features.inputs import DEFAULTS, FLAGS, NAMED, SIZES, TRUTHS, encode

_SPEEDS = ("tflops", "avg_time_ms")
_COLUMNS = (*DEFAULTS, *_SPEEDS, "is_valid")


def read_ck_benchmarks(path: str | PathLike[str]) -> list[dict[str, Any]]:
    """A record for each run: the engine's 22 inputs, `is_valid`, `tflops` and `seconds`.

    The last two are None for a run that failed. Other columns are ignored.
    """
    try:
        text = Path(path).read_bytes().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    lines = io.StringIO(text, newline=None).readlines()
    delimiter = next((mark for line in lines for mark in ",;\t|" if _is_header(line.split(mark))), None)
    if delimiter is None:
        raise FormatError(f"{path} has no header row with the columns m, n and k; it must be a CSV file in UTF-8")
    reader, records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), []
    header: list[str] = []
    try:
        for cells in reader:
            if _is_header(cells):  # again, where files were joined
                header = _header(cells)
            elif header and "".join(cells).strip() and not cells[0].startswith("#"):
                records.append(_record(header, cells, decimal_comma=delimiter != ","))
    except (FormatError, csv.Error) as error:
        raise FormatError(f"{path}, line {reader.line_num}: {error}") from None
    return records


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().strip('"\ufeff').lower()) for cell in cells]


def _is_header(cells: list[str]) -> bool:
    return set(SIZES) <= set(_names(cells))


def _header(cells: list[str]) -> list[str]:
    names = _names(cells)
    missing = [key for key in DEFAULTS if key not in names and key != "split_k"]
    if missing := missing + [" or ".join(_SPEEDS)] * set(_SPEEDS).isdisjoint(names):
        raise FormatError(f"the header has no column {', '.join(missing)}")
    if repeated := [key for key in _COLUMNS if names.count(key) > 1]:
        raise FormatError(f"the header has the column {repeated[0]} twice")
    return names


def _record(header: list[str], cells: list[str], decimal_comma: bool) -> dict[str, Any]:
    if "".join(cells[len(header) :]).strip() or set(header[len(cells) :]) & set(_COLUMNS):
        raise FormatError(f"{len(cells)} values, but the header has {len(header)} columns")
    record: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"split_k": 1, "is_valid": True}
    for number, (key, cell) in enumerate(zip(header, cells, strict=False), 1):
        if key in _COLUMNS:
            try:
                record[key] = _value(key, cell.strip().lower(), decimal_comma)
            except KGraphError as error:
                raise FormatError(f"column {number}: {error}") from None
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
    whole = re.fullmatch(r"\+?([0-9]{1,18})(?:[.,]00?)?", cell)  # with three zeros, the mark might group thousands
    if not whole or not int(whole[1]):
        raise FormatError(f"{key} must be a positive whole number with no separators, not {cell!r}")
    return int(whole[1])
