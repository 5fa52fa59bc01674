"""A table of the engine's inputs, as columns of numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from kgraph.errors import ArgumentError
from kgraph.planning.features.inputs import DEFAULTS, FLAGS, LARGEST, NAMED, SIZES, encode

_BLOCK = 16384
_SLOT_BITS, _SAMPLE_STEP = 14, 61  # a prime step, so that it does not fall in with a sweep


def table_columns(table: Any) -> tuple[dict[str, Any], int]:
    """Each input as an array, or as a number where it is the same throughout; and how many rows there are."""
    if not hasattr(table, "keys"):
        table = {key: table[key] for key in names} if (names := _field_names(table)) else _transposed(table)
    given = {key: table[key] if key in table else table.get(key.upper()) for key in DEFAULTS}
    lengths = {key: len(column) for key, column in given.items() if _is_column(column)}
    rows = max(lengths.values(), default=0)
    if short := [key for key, length in lengths.items() if length != rows]:
        raise ArgumentError(f"the column {short[0]} has {lengths[short[0]]} rows, but another has {rows}")
    if len(table) and (missing := [key for key in SIZES if given[key] is None]):
        raise ArgumentError(f"the table has no column {', '.join(missing)}")
    if len(table) and not lengths:
        raise ArgumentError("the table holds no columns, only single values; `extract` takes one record")
    if not rows:
        return {}, 0
    return {key: _encoded(key, cells) if key in lengths else encode(key, cells) for key, cells in given.items()}, rows


def _field_names(table: Any) -> tuple[str, ...] | None:
    return table.dtype.names if isinstance(table, np.ndarray) else None


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | np.dtype) and getattr(value, "ndim", 1) > 0


def _transposed(records: Any) -> dict[str, list[Any]]:
    rows = list(records) if isinstance(records, Iterable) else [records]
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        raise ArgumentError("a table is a DataFrame, a mapping of columns, or records that are mappings")

    def column(key: str) -> list[Any]:
        try:
            return list(map(itemgetter(key), rows))
        except KeyError:
            return [row.get(key, row.get(key.upper())) for row in rows]

    return {key: column(key) for key in DEFAULTS} if rows else {}


class _Codes(dict[Any, float]):
    """Encodes each distinct cell once."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __missing__(self, cell: Any) -> float:
        self[cell] = code = encode(self.key, cell)
        return code

    def of(self, cells: Any) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, cells), np.float64, len(cells))


def _encoded(key: str, cells: Any) -> np.ndarray:
    if key not in NAMED and (values := _plain_numbers(key, cells)) is not None:
        return values
    codes = _Codes(key)
    try:
        if hasattr(cells, "factorize") and not _holds_objects(cells):  # pandas's categories, or Arrow's strings
            positions, distinct = cells.factorize(use_na_sentinel=False)
            return codes.of(list(distinct)).take(positions)
        if hasattr(cells, "dtype") and (names := np.asarray(cells)).ndim == 1 and names.dtype.kind in "UO":
            return _encoded_by_bytes(names, codes)
        return codes.of(cells)
    except (ArgumentError, TypeError):
        for row, cell in enumerate(np.asarray(cells).tolist() if hasattr(cells, "dtype") else cells):
            try:
                encode(key, cell)
            except ArgumentError as error:
                raise ArgumentError(f"row {row}: {error}") from None
        raise


def _holds_objects(series: Any) -> bool:
    return series.dtype == object or getattr(series.dtype, "storage", None) == "python"


def _plain_numbers(key: str, cells: Any) -> np.ndarray | None:
    """The column as it is, unless a cell needs a default or an error."""
    try:
        values = np.asarray(cells)
    except ValueError:
        return None
    least = 0 if key in SIZES else -LARGEST
    if values.dtype.kind in "biuf" and values.ndim == 1 and least <= values.min() and values.max() <= LARGEST:
        return values.astype(bool, copy=False) if key in FLAGS else values
    return None


def _encoded_by_bytes(cells: np.ndarray, codes: _Codes) -> np.ndarray:
    """Looking each name up in Python would take longer than all the features do, so NumPy keeps a cache of them.

    Cells with equal bytes are equal: the bytes are a string's characters, or an object's address.
    """
    weights = np.random.default_rng(0).integers(2**32, size=cells.itemsize // 4, dtype=np.uint32)
    known_words = np.full((2**_SLOT_BITS, len(weights)), 2**32 - 1, np.uint32)
    known_codes, result = np.zeros(2**_SLOT_BITS), np.empty(len(cells))
    for block in blocks(len(cells)):
        words = np.frombuffer(cells[block].tobytes(), np.uint32).reshape(-1, len(weights))
        slots = (words @ weights >> (32 - _SLOT_BITS)).astype(np.intp)
        if not (is_known := np.array_equal(known_words.take(slots, axis=0), words)):
            taught, rows = np.unique(slots[::_SAMPLE_STEP], return_index=True)
            rows *= _SAMPLE_STEP
            known_words[taught], known_codes[taught] = words[rows], codes.of(cells[block][rows].tolist())
            is_known = np.array_equal(known_words.take(slots, axis=0), words)
        result[block] = known_codes.take(slots) if is_known else codes.of(cells[block].tolist())
    return result


def blocks(rows: int) -> list[slice]:
    """Few enough rows at a time for the intermediate columns to stay in the processor's cache."""
    return [slice(row, row + _BLOCK) for row in range(0, rows, _BLOCK)]
