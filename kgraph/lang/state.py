"""Finding what the body of a loop or a branch changed, of all the Python state that a tile program can reach."""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kgraph.graph.origins import is_program, module_of
from kgraph.lang.bytecode import program_of
from kgraph.lang.spans import Span
from kgraph.lang.values import Value

MISSING: Any = object()
_ATOMS = (int, float, str, bytes, type(None), Value)
_LARGEST_ARRAY = 1 << 20  # bytes that are compared; a loop's second recording still sees what a larger one does


class Place(NamedTuple):
    """A variable, an item or an attribute."""

    owner: Any
    key: Any
    name: str  # as the program would write it

    def get(self) -> Any:
        owner, key = self.owner, self.key
        with suppress(LookupError, AttributeError, ValueError):
            if isinstance(owner, FrameType):
                return owner.f_locals[key]
            if isinstance(owner, dict):
                return owner.get(key, MISSING)
            return owner[key] if isinstance(owner, list | deque) else getattr(owner, key)
        return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.owner, FrameType):
            self.owner.f_locals[self.key] = value
            if sys.version_info < (3, 13):  # until then f_locals is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.owner), ctypes.c_int(0))
        elif isinstance(self.owner, dict | list | deque):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)

    @property
    def is_local(self) -> bool:
        return isinstance(self.owner, FrameType) and self.key not in self.owner.f_code.co_freevars

    @property
    def is_live(self) -> bool:
        """Whether the program may still read what it holds."""
        frame = self.owner
        return not isinstance(frame, FrameType) or self.key in program_of(frame.f_code).live_after(frame.f_lasti)


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any


class Snapshot:
    """It follows containers, iterators, and the program's own objects, classes, functions and modules."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self.held: list[tuple[Place, Any]] = []
        self._summaries: list[tuple[str, Callable[[], Any], Any]] = []
        self._packages = {module_of(frame).partition(".")[0] for frame in frames}
        self._names = frozenset[str]().union(*(program_of(frame.f_code).names for frame in frames))
        self._seen: dict[int, Any] = {}
        self._reached: deque[tuple[str, Any]] = deque()
        for frame in frames:
            for name, value in list(frame.f_locals.items()):
                self._hold(Place(frame, name, name), value)
            self._hold_globals(frame.f_globals, program_of(frame.f_code).names)
        while self._reached:
            self._open(*self._reached.popleft())

    def changes(self) -> list[Change]:
        """The places that hold another object now."""
        found = (Change(place, old, place.get()) for place, old in self.held)
        return [change for change in found if change.new is not change.old]

    def disturbed(self) -> list[str]:
        """The containers that grew or shrank, the arrays that were written, and the iterators that moved on."""
        return [name for name, summarise, old in self._summaries if summarise() != old]

    def _hold(self, place: Place, value: Any) -> None:
        self.held.append((place, value))
        self._reach(place.name, value)

    def _hold_globals(self, namespace: dict[str, Any], names: frozenset[str], prefix: str = "") -> None:
        for name in sorted(names.intersection(namespace)):
            self._hold(Place(namespace, name, prefix + name), namespace[name])

    def _reach(self, name: str, thing: Any) -> None:
        if not isinstance(thing, _ATOMS) and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._reached.append((name[:80], thing))

    def _watch(self, name: str, summarise: Callable[[], Any]) -> None:
        self._summaries.append((name, summarise, summarise()))

    def _is_own(self, module: Any) -> bool:
        """Installed packages have caches and counters that are no part of a program."""
        package, file = str(module).partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        is_installed = package in sys.stdlib_module_names or "-packages" in str(file)
        return is_program(str(module)) and (package in self._packages or not is_installed)

    def _open(self, name: str, thing: Any) -> None:
        if isinstance(thing, list | deque):
            self._watch(name, thing.__len__)
            for number, item in enumerate(thing):
                self._hold(Place(thing, number, f"{name}[{number}]"), item)
        elif isinstance(thing, dict):  # a new entry that holds a kernel value cannot be used once its block has ended
            known = set(thing)
            self._watch(name, lambda: sum(key in known or not isinstance(x, Value | Span) for key, x in thing.items()))
            for key, item in thing.items():
                self._hold(Place(thing, key, f"{name}[{key!r}]" if isinstance(key, str | int) else name), item)
        elif isinstance(thing, set | bytearray):
            self._watch(name, thing.copy)
        elif isinstance(thing, np.ndarray):
            self._watch(name, lambda: thing.nbytes <= _LARGEST_ARRAY and zlib.crc32(thing.tobytes()))
        elif isinstance(thing, tuple | MethodType | partial):
            for part in gc.get_referents(thing):
                self._reach(name, part)
        elif isinstance(thing, FunctionType):
            self._open_function(thing)
        elif isinstance(thing, CellType):
            self._hold(place := Place(thing, "cell_contents", name), place.get())
        elif isinstance(thing, ModuleType):
            self._hold_globals(vars(thing) if self._is_own(thing.__name__) else {}, self._names, f"{name}.")
        elif self._is_own_object(thing):
            self._open_object(name, thing)
        elif isinstance(thing, Iterator):
            self._open_iterator(name, thing)

    def _open_function(self, function: FunctionType) -> None:
        if self._is_own(function.__globals__.get("__name__")):
            self._hold_globals(function.__globals__, program_of(function.__code__).names)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._reach(name, cell)
            self._reach(function.__name__, function.__defaults__)
            self._reach(function.__name__, vars(function))

    def _is_own_object(self, thing: Any) -> bool:
        kind = thing if isinstance(thing, type) else type(thing)
        return isinstance(thing, Span | SimpleNamespace) or self._is_own(kind.__module__)

    def _open_object(self, name: str, thing: Any) -> None:
        self._reach(name, type(thing))
        slots = [slot for kind in type(thing).__mro__ for slot in vars(kind).get("__slots__", ())]
        for key in [*getattr(thing, "__dict__", ()), *slots]:
            place = Place(thing, key, f"{name}.{key}")
            value = vars(thing)[key] if isinstance(thing, type) else place.get()
            if not key.startswith("__") and value is place.get():  # a class may give a new wrapper each time
                self._hold(place, value)

    def _open_iterator(self, name: str, iterator: Iterator[Any]) -> None:
        if isinstance(iterator, GeneratorType):
            frame = iterator.gi_frame
            if frame is None or iterator.gi_running or not self._is_own(module_of(frame)):
                return  # such as the one that the loop itself runs through
            self._watch(name, lambda: iterator.gi_frame and frame.f_lasti)
        self._watch(name, partial(_progress, iterator))
        for part in gc.get_referents(iterator):
            self._reach(name, part if isinstance(part, Iterator) else None)


def _progress(iterator: Iterator[Any]) -> Any:
    numbers = [part for part in gc.get_referents(iterator) if isinstance(part, int | float) and part == part]
    return operator.length_hint(iterator), numbers, isinstance(iterator, itertools.count) and repr(iterator)
