"""The one kernel registry under GEMM, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from kgraph.graph.dims import Choice


class Priority(Choice):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"

    @property
    def level(self) -> int:
        return list(Priority).index(self)


class Registered(Protocol):
    @property
    def identifier(self) -> str: ...
    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts kernels of equal priority, the preferred first."""


KernelT = TypeVar("KernelT", bound=Registered)


class Registry(Generic[KernelT]):
    """Kernels by identifier. The order in which they were registered never matters."""

    def __init__(self, name: str = "default") -> None:
        self.name = name
        self._entries: dict[str, tuple[KernelT, Priority]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[KernelT]:
        return iter(self.get_all())

    def size(self) -> int:
        """How many kernels it holds."""
        return len(self)

    def clear(self) -> None:
        """Remove every kernel."""
        self._entries.clear()

    def register(self, kernel: KernelT, priority: Priority | str | int = Priority.NORMAL) -> bool:
        """Whether the kernel was stored. It replaces one with its identifier only at a higher priority."""
        priority = Priority.of(priority)
        old = self._entries.get(kernel.identifier)
        if old and old[1].level >= priority.level:
            return False
        self._entries[kernel.identifier] = kernel, priority
        return True

    def merge_from(self, other: Registry[KernelT], priority: Priority | str | int = Priority.NORMAL) -> int:
        """Register each of another registry's kernels, and say how many were stored."""
        return sum(self.register(kernel, priority) for kernel in other.get_all())

    def lookup(self, identifier: Any) -> KernelT | None:
        """The kernel with this identifier, or with the identifier of this key."""
        entry = self._entries.get(getattr(identifier, "identifier", identifier))
        return entry and entry[0]

    def get_all(self) -> list[KernelT]:
        """Every kernel, the preferred first."""
        entries = sorted(self._entries.values(), key=lambda e: (-e[1].level, e[0].order, e[0].identifier))
        return [kernel for kernel, _ in entries]

    def filter(self, predicate: Callable[[KernelT], bool]) -> list[KernelT]:
        """The kernels that match. None is removed."""
        return [kernel for kernel in self.get_all() if predicate(kernel)]

    def _keep(self, predicate: Callable[[KernelT], bool]) -> int:
        before = len(self)
        self._entries = {name: entry for name, entry in self._entries.items() if predicate(entry[0])}
        return before - len(self)
