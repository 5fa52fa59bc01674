"""A tile program of the library, as a value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kgraph import lang
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Parameter
from kgraph.lang.program import Declaration

Declarations = dict[str, Declaration]
Tensors = dict[str, Any]


@dataclass(frozen=True)
class TileProgram:
    """Calling one builds its graph. Equal programs build equal graphs, so plans can share their binaries."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    def declarations(self) -> Declarations:
        raise NotImplementedError

    def body(self, t: Tensors) -> None:
        raise NotImplementedError

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(declaration.parameter(name) for name, declaration in self.declarations().items())

    def __call__(self) -> KernelGraph:
        def program(**tensors: Any) -> None:
            self.body(tensors)

        program.__name__ = self.name
        return lang.kernel(**self.declarations())(program)
