"""The tables of the one-call functions, which are kept in memory and in the cache.

Calls of one kind differ only in some lengths. Rounded up, those are a call's cell, and all calls in a cell run the
kernels that were chosen for its largest. So which kernels run does not depend on what was called before.
"""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache

from kgraph.files import derived_name, read_cached, write_derived
from kgraph.runtime import driver
from kgraph.runtime.arrays import ArraySpec, common_device
from kgraph.runtime.calls import Call, Caller, first_call, kind_of
from kgraph.runtime.device import Place
from kgraph.runtime.tables import KernelLaunch, Table, decoded, encoded

MOST_TOKENS = 16384  # that share one weight matrix's few kernels
_USUAL_TILE = 64  # it divides the height of most tall tiles
Cell = tuple[int, ...]
Served = Iterable[tuple[Table, Sequence[Cell]]]


def rounded_up(length: int, bits: int) -> int:
    """To so many significant bits."""
    step = 1 << max(0, length.bit_length() - bits)
    return -(-length // step) * step


def rounded_tokens(length: int) -> int:
    """The rows that meet a weight matrix. A coarser cell would often span two counts of rounds of workgroups."""
    coarse = rounded_up(length, 5)
    return min(coarse, length + -length % _USUAL_TILE) if length <= MOST_TOKENS else coarse


def lengths_between(least: int, most: int, rounded: Callable[[int], int]) -> list[int]:
    """Those to which the lengths in this range are rounded."""
    lengths = [rounded(least)]
    while lengths[-1] < most:
        lengths.append(rounded(lengths[-1] + 1))
    return lengths


def catalogued(
    kind: Hashable,
    target: str | None,
    cell: Cell,
    specs: Mapping[str, ArraySpec],
    make: Callable[[], Served],
    sizes: Mapping[str, int] | None = None,
) -> Call | None:
    """A call by a table that is known, or else by one that `make` gives.

    `kind` is made of plain values. With the arrays' types and storage, it says all that the tables depend on.
    """
    catalogue = _catalogue(kind, kind_of(specs), target, common_device(specs))
    callers, sizes = catalogue.callers[cell], sizes or {}
    if call := first_call(callers, specs, sizes):
        return call
    catalogue.read()  # another process may have added to it
    if call := first_call(callers, specs, sizes):
        return call
    catalogue.add(served := list(make()))
    if call := first_call(callers, specs, sizes):  # so a binary that the driver refuses is not kept
        catalogue.write(table for table, _ in served)
    return call


class _Entry:
    def __init__(self, table: Table, place: Place) -> None:
        self.caller, self.cells = Caller(table, place), set[Cell]()

    @cached_property
    def _table_text(self) -> str:
        return _compact(encoded(self.caller.table))

    def text(self) -> str:
        return f"[{self._table_text},{_compact(list(self.cells))}]"


class _Catalogue:
    def __init__(self, kind: Hashable, arrays: Hashable, target: str | None, place: Place) -> None:
        gpu, record = driver.device(place), driver.chosen_target(target).contents
        hardware = gpu.architecture, gpu.multiprocessors, gpu.shared_bytes, gpu.version()
        self._name, self._stored, self._place = derived_name("tables", kind, arrays, hardware, record), b"", place
        self._entries: dict[Table, _Entry] = {}
        self.callers = defaultdict[Cell, list[Caller]](list)

    def add(self, served: Served) -> None:
        for table, cells in served:
            entry = self._entries.get(table) or self._entries.setdefault(table, _Entry(table, self._place))
            for cell in set(cells) - entry.cells:
                self.callers[cell].append(entry.caller)
            entry.cells.update(cells)

    def read(self) -> None:
        if (stored := read_cached(self._name)) and stored != self._stored:
            self._stored = stored
            with contextlib.suppress(ValueError, LookupError, TypeError):  # it is made again
                self.add((decoded(table), list(map(tuple, cells))) for table, cells in json.loads(stored))

    def write(self, new: Iterable[Table]) -> None:
        for code in {step.code for table in new for step in table.steps if isinstance(step, KernelLaunch)}:
            code.store()
        self._stored = f"[{','.join(entry.text() for entry in list(self._entries.values()))}]".encode()
        write_derived(self._name, self._stored)


_catalogue = lru_cache(1024)(_Catalogue)
_compact = json.JSONEncoder(separators=(",", ":")).encode
