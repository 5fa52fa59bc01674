"""Carrying what a loop or a branch assigns to Python's variables, items and attributes, in variables of the kernel."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import sympy

from kgraph.dtypes import DType, promoted
from kgraph.errors import BuildError
from kgraph.lang.aliases import pass_on
from kgraph.lang.axes import Shape, broadcast
from kgraph.lang.sizes import SymbolicSize
from kgraph.lang.spans import Span
from kgraph.lang.state import MISSING, Change, Place, Snapshot
from kgraph.lang.trace import Region, Trace
from kgraph.lang.values import Value, as_value

_NUMBERS = (numbers.Real, np.bool_, sympy.Expr)
_DEEPEST = 16


class Carrier:
    """A body is recorded, and not run once for each trip or workgroup. So what it changes must live in the kernel."""

    def __init__(self, trace: Trace, what: str) -> None:
        self._trace, self._what = trace, what
        self._variables: dict[tuple[int, Any], tuple[Place, Any]] = {}

    def begin(self) -> None:
        """The body gets its own view of each variable, since what it remembers of one is no good after it."""
        self.end()
        self._snapshot, self._block, self._began = Snapshot(self._trace.stack()), self._trace.block, self._trace.reads

    def end(self) -> None:
        for place, held in self._variables.values():
            place.set(_mapped(lambda x, _: _view(x) if self._is_variable(x) else x, held, held))

    def _is_variable(self, value: Any) -> bool:
        return isinstance(value, Value) and value._carrier is self

    def changes(self) -> list[Change]:
        """Those that matter. Any that cannot be carried is refused."""
        for name in self._snapshot.disturbed():
            raise self._refusal(name, "Keep what changes in a tensor, or in a variable made by lang.zeros")
        changes = [change for change in self._snapshot.changes() if change.new is not MISSING and change.place.is_live]
        carried = [change for change in changes if self._pairs(change)]
        for change in changes:
            if not self._lists_are_its_own(change, changes):
                advice = "It replaces a list that has another name, or whose items it also sets; use a tuple"
                raise self._refusal(change.place.name, advice)
        return carried

    def _lists_are_its_own(self, change: Change, changes: list[Change]) -> bool:
        """A list that replaces another is carried item by item, as a copy. Nothing must be able to tell."""
        before, after = _lists_in(change.old), _lists_in(change.new)
        if before == after:
            return True
        for place, old in self._snapshot.held:
            is_another_name = place is not change.place and place.is_live and id(place.owner) not in before | after
            if is_another_name and (_lists_in(old) & before or _lists_in(place.get()) & after):
                return False
        return not any(id(other.place.owner) in before for other in changes)

    def unsteady(self) -> str | None:
        """A variable that this recording has left with another number than the last did."""
        for place, old, new in self._snapshot.changes():
            pairs = _leaves(old, new)
            if any(isinstance(a, (*_NUMBERS, str)) and type(a) is type(b) and not _same(a, b) for a, b in pairs):
                return place.name
        return None

    def _refusal(self, name: str, advice: str) -> BuildError:
        return BuildError(f"`{name}` changes inside {self._what}, where only the kernel's values can. {advice}")

    def _pairs(self, change: Change) -> list[tuple[Any, Any]]:
        """The old and the new value of each part that needs a variable."""
        pairs, name = [], change.place.name
        for old, new in _leaves(change.old, change.new):
            if _same(old, new) or (self._is_fresh(new) and self._is_temporary(old, new)):
                continue
            if not (isinstance(old, (Value, *_NUMBERS)) and isinstance(new, (Value, *_NUMBERS))):
                found = f"It goes from {type(old).__name__} to {type(new).__name__}"
                raise self._refusal(name, f"{found}; start it as a number, a tile, or a span of the same size")
            if not (change.place.is_local or isinstance(old, Value) or isinstance(new, Value)):
                raise self._refusal(name, f'Start it as a kernel value: `{name} = lang.full({old!r}, dtype="...")`')
            pairs.append((old, new))
        return pairs

    def _is_fresh(self, new: Any) -> bool:
        """Whether it was made in the body, so that any use on another trip, or afterwards, is refused."""
        value = new.start if isinstance(new, Span) else new
        return isinstance(value, Value) and self._block in value._block.outwards()

    def _is_temporary(self, old: Any, new: Any) -> bool:
        """Whether a name was only used again, for something else."""
        if not (isinstance(old, Value) and isinstance(new, Value)):
            return isinstance(old, Value | Span)
        if self._is_variable(old) or old._last_read > self._began:
            return False
        fits = all(1 in pair or len({*pair}) == 1 for pair in zip(old.shape[::-1], new.shape[::-1], strict=False))
        return not (fits and old._block in self._block.outwards())

    def lacks_variables(self, changes: list[Change]) -> bool:
        return any(self._needs_variable(change, *pair) for change in changes for pair in self._pairs(change))

    def _needs_variable(self, change: Change, old: Any, new: Any) -> bool:
        return not self._is_variable(old) or self._kind(change, old, new) != (old.shape, old.dtype)

    def allocate(self, block: Region, changes: list[Change]) -> None:
        """Before the block, give a variable to each part that has none that is large enough."""
        for change in changes:
            place, needy = change.place, [pair for pair in self._pairs(change) if self._needs_variable(change, *pair)]
            held = _mapped(partial(self._variable, block, change, needy), change.old, change.new)
            self._variables[id(place.owner), place.key] = place, held

    def _variable(self, block: Region, change: Change, needy: list[tuple[Any, Any]], old: Any, new: Any) -> Any:
        if not any(old is a and new is b for a, b in needy):
            return old
        shape, dtype = self._kind(change, old, new)
        with self._trace.ahead_of(block):
            variable = Value._allocate(shape, dtype, change.place.key if change.place.is_local else "")
            variable[...] = _view(old) if self._is_variable(old) else old
        variable._carrier = self
        if _is_tile(old):
            variable._identity.may_be(old._identity.candidates)
        return variable

    def _kind(self, change: Change, *ends: Any) -> tuple[Shape, DType]:
        old, new = map(as_value, ends)
        try:
            shape = broadcast(old.shape, new.shape)
        except BuildError:
            raise self._refusal(change.place.name, f"Its shape goes from {old.shape} to {new.shape}") from None
        typed = [value.dtype if value._wraps or value.dtype.kind != "int" else DType.U8 for value in (old, new)]
        return shape, old.dtype if old.dtype is new.dtype else promoted(*typed)

    def assign(self, changes: list[Change]) -> bool:
        """All at once, as in `a, b = b, a`. Gives whether a variable has gained an alias."""
        updates = []
        for place, old, new in changes:
            pairs = _leaves(old if self._trace.block.is_loop else self._variables[id(place.owner), place.key][1], new)
            updates += [(held, value) for held, value in pairs if self._is_variable(held)]
        tiles = [(held._identity, value._identity) for held, value in updates if _is_tile(value)]
        written = {held.storage for held, _ in updates}
        updates = [(held, x.astype(x.dtype) if getattr(x, "storage", None) in written else x) for held, x in updates]
        for held, value in updates:
            Value(held._expr, held.shape, held.dtype, held.storage)[...] = value  # its aliases keep what they hold
        return pass_on(tiles, self._block.parent or self._block)


def check_aliases(tile: Value) -> None:
    """Refuse to update a tile in place if Python might also change what another name holds, and that is still used."""
    for place, held in Snapshot(tile._trace.stack()).held:
        parts = (part for part, _ in _leaves(held, held) if _is_tile(part))
        if any(part._identity in tile._identity.aliases for part in parts) and place.is_live:
            raise BuildError(
                f"`{place.name}` may or may not be the tile that is updated in place here, depending on how a loop or "
                "a branch runs. Make a new tile instead, as in `x = x + y`"
            )


def _lists_in(value: Any, depth: int = 0) -> set[int]:
    """The ids of those that it is or holds."""
    if depth > _DEEPEST or not isinstance(value, tuple | list):
        return set()
    own = {id(value)} if isinstance(value, list) else set()
    return own.union(*(_lists_in(item, depth + 1) for item in value))


def _is_tile(value: Any) -> bool:
    return isinstance(value, Value) and bool(value.shape)


def _view(variable: Value) -> Value:
    """The same registers, as a value of the block that is being recorded."""
    view = Value(variable._expr, variable.shape, variable.dtype, variable.storage)
    view._carrier, view._identity = variable._carrier, variable._identity
    return view


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Value) or isinstance(new, Value):
        return old is new or (type(old) is type(new) is SymbolicSize and old._expr is new._expr)
    return old is new or (type(old) is type(new) and isinstance(old, (*_NUMBERS, str, range)) and str(old) == str(new))


def _parts(old: Any, new: Any) -> list[tuple[Any, Any]] | None:
    """Side by side, if the two are alike but for those."""
    if type(old) is not type(new):
        return None
    if isinstance(old, Span) and (old.size, old.axis) == (new.size, new.axis):
        return [(old.start, new.start)]
    return list(zip(old, new, strict=True)) if isinstance(old, tuple | list) and len(old) == len(new) else None


def _leaves(old: Any, new: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    if depth > _DEEPEST or (parts := _parts(old, new)) is None:
        yield old, new
        return
    for pair in parts:
        yield from _leaves(*pair, depth + 1)


def _mapped(change: Callable[[Any, Any], Any], old: Any, new: Any, depth: int = 0) -> Any:
    """A copy of `old`, with `change` applied to each part and its counterpart in `new`."""
    parts = None if depth > _DEEPEST else _parts(old, new)
    if parts is None:
        return change(old, new)
    items = [_mapped(change, *pair, depth + 1) for pair in parts]
    if all(item is pair[0] for item, pair in zip(items, parts, strict=True)):
        return old
    if isinstance(old, Span):
        moved = copy.copy(old)
        moved.start = items[0]
        return moved
    return getattr(old, "_make", type(old))(items)
