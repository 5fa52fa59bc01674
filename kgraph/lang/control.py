"""The grid, loops and branches of a tile program."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from kgraph.analysis.loops import Range
from kgraph.dtypes import DType
from kgraph.errors import BuildError
from kgraph.graph import ops
from kgraph.graph.expr import INT32_MAX, ONE, TRUE, ZERO, Expr, apply, cast, typed_ref, where
from kgraph.graph.origins import origin_at
from kgraph.graph.sizes import Size, is_symbolic, tile_count
from kgraph.lang.bytecode import program_of
from kgraph.lang.carrying import Carrier
from kgraph.lang.functions import maximum
from kgraph.lang.sizes import SymbolicSize
from kgraph.lang.spans import Span, checked_tile, scalar_index
from kgraph.lang.trace import Trace, at_line, current
from kgraph.lang.values import Value, as_value, formula
from kgraph.transforms.accesses import add_grid
from kgraph.transforms.editing import update_op
from kgraph.transforms.loops import loop_over

_MOST_RECORDINGS = 32  # each but the last two finds a new variable to carry, or a wider type or an alias for one


def _tiles(size: Any, tile: int | None, what: str) -> Size:
    checked = scalar_index(size, what)
    if checked.expr.lo > DType.I32.limits[1]:
        raise BuildError(f"{what} must fit 32 bits, and {checked.expr} does not")
    if isinstance(size, SymbolicSize):
        size = size._sympy_()
    elif not is_symbolic(size):
        size = checked.expr.constant if checked.expr.op == "const" else checked.expr
    return tile_count(size, checked_tile(1 if tile is None else tile))


def _trips_between(first: Expr, end: Expr) -> Expr:
    return where(first < end, apply("min", end - first, INT32_MAX), 0)


def _indices(dimension: int, tile: int | None, origin: Value | None = None) -> Any:
    number = formula(typed_ref(dimension, "int", *DType.I32.limits))
    first = number if tile is None else number * tile
    first = first if origin is None else first + origin
    return first if tile is None else Span(first, tile)


def grid(size: Size, tile: int | None = None) -> Any:
    """Add an axis to the grid of workgroups; later axes vary faster.

    Gives this workgroup's index in `range(size)` or, with `tile`, its Span of that range.
    """
    trace = current()
    graph, count = trace.graph, _tiles(size, tile, "the size of a grid")
    if trace.block is not trace.root or as_value(count).expr.refs:
        raise BuildError("lang.grid belongs outside loops and branches, with a size that is known at launch")
    trace.naming += trace.stack()[:1]
    return _indices(add_grid(graph, count), tile)


def loop(
    stop: Any,
    tile: int | None = None,
    start: Any = 0,
    *,
    stages: int | None = None,
    has_producer: bool | None = None,
    ping_pong: bool = False,
    aligned: bool = True,
) -> Iterator[Any]:
    """A loop in the kernel, for a Python `for`. Gives each index of `range(start, stop)`.

    With `tile`, gives each Span that overlaps that range; spans start at multiples of `tile`, or at `start` if they are
    not `aligned`. The other keywords are fields of its `ops.Schedule`.
    """
    trace, origin = current(), None
    if not aligned:
        origin = scalar_index(start, "the start of a loop")
        start, stop = 0, maximum(scalar_index(stop, "the bound of a loop") - origin, 0)
    count, given = _tiles(stop, tile, "the bound of a loop"), scalar_index(start, "the start of a loop")
    first = given.expr // (tile or 1)
    if any(x.dtype in (DType.I64, DType.U32) for x in (given, as_value(stop))):  # a loop counts in 32 bits
        skipped = formula(first * (tile or 1)) + (0 if origin is None else origin)
        origin, first, count = skipped, ZERO, _trips_between(first, as_value(count).expr)
    dimension, op = loop_over(trace.graph, Range(first, as_value(count).expr, ONE), count, "")
    if (schedule := ops.Schedule(stages=stages, has_producer=has_producer, ping_pong=ping_pong)) != ops.Schedule():
        update_op(trace.graph, op, schedule=schedule)
    trace.attach(op)
    carrier, last = Carrier(trace, "a lang.loop"), None
    # The body is recorded until it has a variable for all that it carries, and then once more, to see that it repeats.
    for _ in range(_MOST_RECORDINGS):
        _check_iterated(trace)
        mark, block = trace.mark(), trace.open(op, is_loop=True, is_rehearsal=last is not None)
        carrier.begin()
        yield _indices(dimension, tile, origin)
        trace.check_innermost(block)
        changes = carrier.changes()
        is_complete = not carrier.lacks_variables(changes) and not block.updated
        if is_complete:
            has_new_aliases = carrier.assign(changes)  # which the next trip's updates must be checked against
            recording = trace.since(mark)
            if last is not None and ((name := carrier.unsteady()) or recording != last):
                raise BuildError(
                    f"{f'`{name}`' if name else 'the body'} is not the same on each trip of this lang.loop, because of "
                    "Python state such as an iterator, enumerate or zip. Work it out from the loop's own index, or "
                    "unroll the loop with Python's range"
                )
            if block.is_rehearsal and not has_new_aliases:
                name_after_variables(trace.stack()[0])
                trace.close(block)
                carrier.end()
                return
        last = recording if is_complete else None
        trace.discard(block, mark)
        carrier.allocate(block, changes)
        trace.close(block)
        for value in block.updated:
            value._give_registers(block)
    raise BuildError("what this lang.loop carries does not settle; start each variable with its final shape and dtype")


def _check_iterated(trace: Trace) -> None:
    """It may pass through the program's own generators, but a `for` must take it in the end."""
    for frame in trace.stack():
        if not program_of(frame.f_code).is_iterating(frame.f_lasti):
            raise BuildError(
                "lang.loop is for a `for` statement, and not for list, sum or next. To add up, write "
                "`total = 0.0` and then `for k in lang.loop(n): total += ...`"
            )
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return


class _Branch:
    def __init__(self, condition: Value) -> None:
        self._trace, self._condition = current(), cast(condition.expr, DType.BOOL)
        self._trace.unentered[self] = at_line(_not_entered(), origin_at(self._trace.stack()[0]))

    def __bool__(self) -> NoReturn:
        raise _not_entered()

    def __enter__(self) -> None:
        trace = self._trace
        trace.unentered.pop(self, None)
        if self._condition is not TRUE:
            self._block = trace.open(trace.emit(ops.ConditionalOp(self._condition)))
            self._entries = {frame: frame.f_lasti for frame in trace.stack()}
            self._carrier = Carrier(trace, "a lang.when")
            self._carrier.begin()

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error or self._condition is TRUE:
            return
        self._trace.check_innermost(self._block)
        for frame in self._trace.stack():
            entry = self._entries.get(frame, frame.f_lasti)
            if entry != frame.f_lasti and program_of(frame.f_code).leaves_with_early(entry, frame.f_lasti):
                raise BuildError(
                    "return, continue and break cannot leave a lang.when, since they would do so for every workgroup "
                    "and trip. Put what follows under `with lang.when(~condition):` instead"
                )
        changes = self._carrier.changes()
        self._carrier.allocate(self._block, changes)
        self._carrier.assign(changes)
        self._trace.close(self._block)
        self._carrier.end()


def _not_entered() -> BuildError:
    return BuildError("lang.when is for a `with` statement: write `with lang.when(condition):`")


def when(condition: Any) -> _Branch:
    """A branch in the kernel, for a Python `with`. The condition is a scalar."""
    condition = as_value(condition)
    if condition.shape:
        raise BuildError("lang.when takes a scalar condition; for a tile of conditions use lang.where")
    return _Branch(condition._frozen())


def name_after_variables(*frames: FrameType) -> None:
    """Give unnamed dimensions the names of the Python variables that hold them, for pictures and source."""
    coordinates = current().graph.coordinates
    for name, value in [item for frame in frames for item in frame.f_locals.items()]:
        value = value.start if isinstance(value, Span) else value
        tag = value._dimension_in(current()) if isinstance(value, Value) else None
        if tag is not None and not coordinates[tag].name:
            coordinates[tag] = replace(coordinates[tag], name=name)
