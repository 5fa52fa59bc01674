"""Batch extraction of GEMM features from each kind of table, beside a loop over the rows. No GPU is needed."""

from __future__ import annotations

import io
import statistics
import time
import timeit
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from kgraph.bench.timing import OURS, Measurement
from kgraph.planning.features import GemmFeatureEngine

ROWS = 1_000_000
_RECORDS = 100_000  # a million dicts would take a gigabyte
_LOOPED = 2000
_RUNS = 5


def features() -> Iterator[Measurement]:
    engine, columns = GemmFeatureEngine(), random_columns(ROWS)
    cells = (column[:_RECORDS].tolist() for column in columns.values())
    records = [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
    tables: dict[str, tuple[Any, int]] = {"NumPy columns": (columns, ROWS), "records": (records, _RECORDS)}
    if find_spec("pandas"):
        pandas = import_module("pandas")
        frame = pandas.DataFrame(columns)
        tables["DataFrame, no string shared"] = frame, ROWS
        tables["DataFrame from a CSV"] = pandas.read_csv(io.StringIO(frame.to_csv(index=False))), ROWS
    start = time.perf_counter()
    expected = [engine.extract(record, record) for record in records[:_LOOPED]]
    each_row = (time.perf_counter() - start) / _LOOPED
    for name, (table, rows) in tables.items():
        np.testing.assert_allclose(engine.extract_batch(table)[:_LOOPED], expected, rtol=1e-12)
        seconds = statistics.median(timeit.repeat(lambda: engine.extract_batch(table), number=1, repeat=_RUNS))  # noqa: B023
        note = f"{rows / seconds / 1e6:.2f} million rows a second"
        yield Measurement(f"{name}, {rows} rows", {OURS: seconds, "row by row": each_row * rows}, note)


def random_columns(rows: int) -> dict[str, np.ndarray]:
    """Every column varies, in no order."""
    generator = np.random.default_rng(0)
    choices = GemmFeatureEngine().parameter_space
    choices |= {"split_k": [1, 2, 4, 8], "layout": ["rcr", "rrr", "crr", "ccr"]}
    choices["dtype"] = ["fp8", "fp16", "bf16", "fp32"]
    sizes = {axis: generator.integers(1, 32768, rows) for axis in "mnk"}
    return sizes | {key: generator.choice(values, rows) for key, values in choices.items()}
