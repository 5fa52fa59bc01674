"""CSV files with a row for each GEMM, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from os import PathLike
from typing import Any, TypeVar

from kgraph.errors import FormatError, KGraphError
from kgraph.files import read_text

T = TypeVar("T")
# With three zeros and no exponent, the mark might group thousands.
_WHOLE = re.compile(r"\+?(?:[0-9]+(?:[.,]00?)?|[0-9](?:[.,][0-9]+)?e\+?[0-9]{1,2})")


def read_rows(
    path: str | PathLike[str],
    columns: Sequence[str],
    required: Sequence[Sequence[str]],
    value: Callable[[str, str, bool], Any],
    record: Callable[[dict[str, Any]], T],
) -> list[T]:
    """A `record` of each row's values in `columns`. The header needs one name from each entry of `required`.

    `value` is given a column's name, a cell in lower case, and whether a comma is the decimal mark.
    """
    lines = io.StringIO(read_text(path), newline=None).readlines()
    delimiter = next((mark for line in lines for mark in ",;\t|" if _is_header(line.split(mark))), None)
    if delimiter is None:
        raise FormatError(f"{path} has no header row with the columns m, n and k; it must be a CSV file in UTF-8")

    def values(header: list[str], cells: list[str]) -> dict[str, Any]:
        if "".join(cells[len(header) :]).strip() or set(header[len(cells) :]) & set(columns):
            raise FormatError(f"{len(cells)} values, but the header has {len(header)} columns")
        found = {}
        for number, (key, cell) in enumerate(zip(header, cells, strict=False), 1):
            if key in columns:
                try:
                    found[key] = value(key, cell.strip().lower(), delimiter != ",")
                except KGraphError as error:
                    raise FormatError(f"column {number}: {error}") from None
        return found

    reader, records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), []
    header: list[str] = []
    try:
        for cells in reader:
            if _is_header(cells):  # again, where files were joined
                header = _header(cells, columns, required)
            elif header and "".join(cells).strip() and not _is_comment(cells[0]):
                records.append(record(values(header, cells)))
    except (KGraphError, csv.Error) as error:
        raise FormatError(f"{path}, line {reader.line_num}: {error}") from None
    return records


def positive_integer(key: str, cell: str) -> int:
    number = Decimal(cell.replace(",", ".")) if _WHOLE.fullmatch(cell) else 0
    if not (0 < number < 10**18 and number == int(number)):
        raise FormatError(f"{key} must be a positive whole number with no separators, not {cell!r}")
    return int(number)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().strip('"\ufeff').lower()) for cell in cells]


def _is_header(cells: list[str]) -> bool:
    return {"m", "n", "k"} <= set(_names(cells))


def _header(cells: list[str], columns: Sequence[str], required: Sequence[Sequence[str]]) -> list[str]:
    names = _names(cells)
    if missing := [" or ".join(choices) for choices in required if set(choices).isdisjoint(names)]:
        raise FormatError(f"the header has no column {', '.join(missing)}")
    if repeated := [key for key in columns if names.count(key) > 1]:
        raise FormatError(f"the header has the column {repeated[0]} twice")
    return names


def _is_comment(cell: str) -> bool:
    """A spreadsheet's errors, such as #N/A and #DIV/0!, start as comments do."""
    return cell.startswith("#") and not re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cell.strip())
