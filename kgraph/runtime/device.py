"""What kgraph asks of a GPU. `cuda.py` and `hip.py` answer it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from kgraph.dtypes import DType
from kgraph.targets.records import Target

Launch = Callable[[Any, Any, int], None]  # takes a table of pointers to the kernel's arguments, a grid and a stream


def grid_limits(runtime: str, threads: int) -> tuple[int, int, int]:
    """The most workgroups of so many threads along each axis of a launch. HIP counts an axis's threads in 32 bits."""
    return min(2**31 - 1, (2**32 - 1) // threads) if runtime == "hip" else 2**31 - 1, 65535, 65535


class Place(NamedTuple):
    """Where an array is. Each runtime counts its own GPUs from 0."""

    runtime: str
    ordinal: int

    def __str__(self) -> str:
        return "the CPU" if self == CPU else f"{'AMD ' * (self.runtime == 'hip')}GPU {self.ordinal}"


CPU = Place("cpu", -1)


class Box(NamedTuple):
    """What TMA copies at once, as in a graph's `TensorMap`."""

    dtype: DType
    sides: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int


class Device(ABC):
    """One GPU. Addresses and streams are integers, and stream 0 is the default one.

    The abstract methods from `allocate` on are called within `current`.
    """

    VISIBILITY: ClassVar[tuple[str, ...]]  # the environment variables that choose which GPUs a process sees
    place: Place
    name: str
    architecture: str  # the compiler's name for it
    multiprocessors: int
    shared_bytes: int  # for one workgroup
    memory_bytes: int

    @staticmethod
    @abstractmethod
    def version() -> str:
        """Of the runtime. Raises `ToolError` if that is missing."""

    @staticmethod
    @abstractmethod
    def count() -> int:
        """How many GPUs the runtime sees."""

    @property
    @abstractmethod
    def target(self) -> str:
        """The name of the best record for it. Raises `ArgumentError` if there is none."""

    @abstractmethod
    def runs(self, target: Target) -> bool: ...

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make it this thread's GPU for a while."""

    @abstractmethod
    def load(self, code: bytes, entry: str, shared_bytes: int) -> Any:
        """A binary's function, which stays loaded."""

    @abstractmethod
    def launcher(self, function: Any, threads: int, shared_bytes: int, early: bool) -> Launch:
        """The launch, whichever GPU is current. An `early` one may start before the kernel ahead of it has ended."""

    @abstractmethod
    def synchronize(self, stream: int | None = None) -> None:
        """Wait for a stream, or else for all of them."""

    def clear(self, address: int, size: int, stream: int) -> None:
        with self.current():
            self.fill(address, 0, size, stream)

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None:
        """The collector calls this at any time, so it needs no `current` and raises nothing."""

    @abstractmethod
    def fill(self, address: int, byte: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, dest: int, source: int, size: int) -> None: ...

    @abstractmethod
    def download(self, dest: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, dest: int, source: int, size: int) -> None: ...

    @abstractmethod
    def create_event(self) -> Any: ...

    @abstractmethod
    def record(self, event: Any, stream: int) -> None: ...

    @abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def destroy_event(self, event: Any) -> None: ...
