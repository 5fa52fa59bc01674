"""The engine's inputs, as columns of numbers: from one record, or from a table."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from operator import itemgetter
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
_LARGEST = 2.0**64
_BLOCK = 16384
_SLOT_BITS, _SAMPLE_STEP = 14, 61  # a prime step, so that it does not fall in with a sweep
TRUTHS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value)) or str(value) == "<NA>"


def encode(key: str, value: Any) -> float:
    """A size itself, a flag's 1 or 0, a category's code, or a dtype's bytes."""
    if is_null(value):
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
    if not (is_number and (0 if key in SIZES else -_LARGEST) <= value <= _LARGEST):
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
    least = 0 if key in SIZES else -_LARGEST
    if values.dtype.kind in "biuf" and values.ndim == 1 and least <= values.min() and values.max() <= _LARGEST:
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
