"""The grid, loops and branches of a tile program."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from kgraph.analysis.loops import Range
from kgraph.dtypes import DType
from kgraph.errors import BuildError
from kgraph.graph import dims, ops
from kgraph.graph.effects import effects
from kgraph.graph.expr import ONE, cast, position, typed_ref
from kgraph.graph.sizes import Size, tile_count
from kgraph.lang.trace import current
from kgraph.lang.values import Value, as_value, formula
from kgraph.transforms.loops import loop_over


class Span:
    """`size` consecutive indices along one axis of a tensor, from `start`: one side of a tile."""

    def __init__(self, start: Any, size: int) -> None:
        self.start, self.size = _scalar_index(start, "the start of a span"), checked_tile(size)
        self.axis: int | None = None

    def along(self, axis: int) -> Span:
        """The same indices, pinned to a tile's rows (0) or columns (1), wherever they stand in a subscript."""
        if axis not in (0, 1):
            raise BuildError(f"a span lies along the axis 0 or 1, not {axis!r}")
        pinned = Span(self.start, self.size)
        pinned.axis = axis
        return pinned

    @property
    def indices(self) -> Value:
        """`rows` if it is pinned to them, and otherwise `columns`."""
        return self.rows if self.axis == 0 else self.columns

    @property
    def rows(self) -> Value:
        """The indices, as a column of row numbers."""
        return self.start + formula(position(0, self.size), (self.size, 1))

    @property
    def columns(self) -> Value:
        """The indices, as a row of column numbers."""
        return self.start + formula(position(1, self.size), (1, self.size))


def checked_tile(size: Any) -> int:
    if not isinstance(size, int) or size < 1:
        raise BuildError(f"a side of a tile must be a positive int, not {size!r}")
    return size


def _scalar_index(value: Any, what: str) -> Value:
    value = as_value(value)
    if value.shape or value.dtype.kind != "int":
        raise BuildError(f"{what} must be an integer scalar, not {value!r}")
    return value


def _tiles(size: Any, tile: int | None, what: str) -> Size:
    checked = _scalar_index(size, what)
    if checked.storage is not None:
        checked = checked.astype(DType.I32)  # a copy, which later updates leave alone
    return tile_count(checked.expr if isinstance(size, Value) else size, checked_tile(1 if tile is None else tile))


def _indices(dimension: int, tile: int | None) -> Any:
    number = formula(typed_ref(dimension, "int"))
    return number if tile is None else Span(number * tile, tile)


def grid(size: Size, tile: int | None = None) -> Any:
    """Add an axis to the grid of workgroups; later axes vary faster.

    Gives this workgroup's index in `range(size)` or, with `tile`, its Span of that range.
    """
    trace = current()
    graph, count = trace.graph, _tiles(size, tile, "the size of a grid")
    if len(trace.open_blocks) > 1 or as_value(count).expr.refs:
        raise BuildError("lang.grid belongs outside loops and branches, with a size that is known at launch")
    trace.frames.append(_caller())
    axis = len(graph.launch_axes())
    dimension = graph.coordinates.add(dims.Grid(axis, size=count))
    graph.mapper.connect(trace.block, dimension, dims.Grid, axis)
    return _indices(dimension, tile)


def loop(stop: Any, tile: int | None = None, start: Any = 0) -> Iterator[Any]:
    """A loop in the kernel, for a Python `for`. Gives each index of `range(start, stop)`.

    With `tile`, gives each Span that overlaps that range; spans start at multiples of `tile`.
    """
    trace = current()
    count = _tiles(stop, tile, "the bound of a loop")
    first = _scalar_index(start, "the start of a loop").expr // (tile or 1)
    if first.hi < 0:
        raise BuildError(f"a loop cannot start below 0, as this one does at {start}")
    dimension, op = loop_over(trace.graph, Range(first, as_value(count).expr, ONE), count, "")
    caller = _caller()
    before = _local_values(caller)
    trace.open_blocks.append(trace.attach(op))
    yield _indices(dimension, tile)
    name_after_variables(caller)
    _refuse_rebinding(op, before, _local_values(caller))
    trace.close(op)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """A branch in the kernel, for a Python `with`. The condition is a scalar."""
    trace, condition = current(), as_value(condition)
    if condition.shape:
        raise BuildError("lang.when takes a scalar condition; for a tile of conditions use lang.where")
    if condition.expr.constant:
        yield
        return
    op = trace.emit(ops.ConditionalOp(cast(condition.expr, DType.BOOL)))
    trace.open_blocks.append(op)
    yield
    trace.close(op)


def _caller() -> FrameType | None:
    """The frame of the tile program that called the function that calls this."""
    return sys._getframe(2)


def _local_values(frame: FrameType | None) -> dict[str, Value]:
    return {name: value for name, value in (frame.f_locals if frame else {}).items() if isinstance(value, Value)}


def _refuse_rebinding(op: int, before: dict[str, Value], after: dict[str, Value]) -> None:
    """The body is traced once, so `x = f(x)` would silently use the first `x` on every trip."""
    graph = current().graph
    read = {tag for inner in graph.control.walk(op) for tag in effects(graph, inner).reads}
    for name, value in before.items():
        if after.get(name, value) is not value and value.storage in read:
            raise BuildError(f"`{name} = ...` in a loop makes a new value; to carry it on, write `{name}[...] = ...`")


def name_after_variables(frame: FrameType | None) -> None:
    """Give unnamed dimensions the names of the Python variables that hold them, for pictures and source."""
    coordinates = current().graph.coordinates
    for name, value in (frame.f_locals if frame else {}).items():
        value = value.start if isinstance(value, Span) else value
        tag = value._dimension_in(current()) if isinstance(value, Value) else None
        if tag is not None and not coordinates[tag].name:
            coordinates[tag] = replace(coordinates[tag], name=name)
