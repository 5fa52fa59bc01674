"""Convolution kernels, and the checks and enumeration of their ids."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kgraph.errors import ArgumentError
from kgraph.planning import registry
from kgraph.planning.conv.problem import Conv, Direction
from kgraph.planning.ids import AUTOMATIC, INT32_MAX, parse_id

SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, AUTOMATIC)
LARGE_TENSOR = "Large_Tensor"  # in a name, it promises 64-bit indices


class Kernel:
    """A convolution kernel's name, with its checks `supports(problem)` and `supports_split_k(problem, split_k)`.

    By default it supports every problem, with any split. `workspace(problem, split_k)` gives bytes, by default none.
    """

    order = ()

    def __init__(
        self,
        name: str,
        supports: Callable[[Any], bool] = lambda problem: True,
        supports_split_k: Callable[[Any, int], bool] | None = None,
        workspace: Callable[[Any, int], int] = lambda problem, split_k: 0,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise ArgumentError(f"a kernel's name must be a string that is not empty, not {name!r}")
        self.name, self.supports, self.workspace = name, supports, workspace
        self.supports_split_k = (lambda problem, _: supports(problem)) if supports_split_k is None else supports_split_k
        for role in ("supports", "supports_split_k", "workspace"):
            if not callable(getattr(self, role)):
                raise ArgumentError(f"{role} of {name} must be a function, not {getattr(self, role)!r}")

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    @property
    def identifier(self) -> str:
        """Its key in a registry, which is its name."""
        return self.name


class Registry(registry.Registry[Kernel]):
    """Convolution kernels, under MIOpen's rules for ids. A malformed or unknown id is unsupported, never an error."""

    def get_all(self) -> list[Kernel]:
        """Every kernel, in the order of registration. A priority only decides which of two keeps a name."""
        return [kernel for kernel, _ in self._entries.values()]

    def supports_id(self, id: str, problem: Any, split_k_mode: bool = True) -> bool:
        """Whether the kernel `name+split_k` can run the problem. Without `split_k_mode`, the whole id is the name."""
        if split_k_mode:
            pair = parse_id(id)
            return pair is not None and self.supports_split_k(*pair, problem)
        kernel = self._eligible(id, problem)
        return bool(kernel and kernel.supports(problem))

    def supports_split_k(self, name: str, split_k: int, problem: Any) -> bool:
        """Whether the kernel of this name can run the problem with this split."""
        kernel = self._eligible(name, problem)
        return bool(kernel and kernel.supports_split_k(problem, split_k))

    def pairs(self, problem: Any, deterministic: bool = False) -> list[tuple[Kernel, int]]:
        """Each kernel that supports the problem, with each of its splits. A deterministic problem is never split."""
        splits = (1,) if deterministic or (isinstance(problem, Conv) and problem.deterministic) else SPLITS
        kernels = self._supporting(problem)
        return [(kernel, split) for kernel in kernels for split in splits if kernel.supports_split_k(problem, split)]

    def ids(self, problem: Any, split_k_mode: bool = True, deterministic: bool = False) -> list[str]:
        """The ids of the `pairs`; or, without `split_k_mode`, the names of the kernels that support the problem."""
        if split_k_mode:
            return [f"{kernel.name}+{split_k}" for kernel, split_k in self.pairs(problem, deterministic)]
        return [kernel.name for kernel in self._supporting(problem)]

    def max_workspace(self, problem: Any, deterministic: bool = False) -> int:
        """The most bytes of workspace that any of the `pairs` needs."""
        pairs = self.pairs(problem, deterministic)
        return max((kernel.workspace(problem, split_k) for kernel, split_k in pairs), default=0)

    def _supporting(self, problem: Any) -> list[Kernel]:
        return self.filter(lambda kernel: self.supports_id(kernel.name, problem, split_k_mode=False))

    def _eligible(self, name: object, problem: Any) -> Kernel | None:
        kernel = self.lookup(name) if isinstance(name, str) else None
        is_large = isinstance(problem, Conv) and has_large_tensor(problem)
        return kernel if kernel and (LARGE_TENSOR in kernel.name or not is_large) else None


def has_large_tensor(problem: Conv) -> bool:
    """Whether a length or a stride is past 32 bits; for backward weights, also a span. Symbolic ones are not."""
    extents = [extent for extents in (*problem.shapes.values(), *problem.strides.values()) for extent in extents]
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        extents += map(math.prod, problem.shapes.values())
    return any(isinstance(extent, int) and extent > INT32_MAX for extent in extents)
