"""Declaring a kernel's parameters, and tracing its function into a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from kgraph.dtypes import as_dtype
from kgraph.errors import BuildError
from kgraph.graph import ops
from kgraph.graph.expr import symbol
from kgraph.graph.indexing import symbols_of
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import MULTIPROCESSORS, Access, Parameter
from kgraph.graph.sizes import Size, size_symbol
from kgraph.lang.control import name_after_variables
from kgraph.lang.tensors import Tensor
from kgraph.lang.trace import Trace
from kgraph.lang.values import formula
from kgraph.transforms.cleanup import fuse_assignments, tidy


class Declaration:
    """`shape` is a string of names and numbers, such as "B M 128", or a sequence of ints and sympy sizes."""

    access: ClassVar[Access]

    def __init__(self, shape: str | Sequence[Size], dtype: object = "f32") -> None:
        sizes = shape.replace(",", " ").split() if isinstance(shape, str) else shape
        self.shape, self.dtype = tuple(map(_size, sizes)), as_dtype(dtype)
        if not self.shape and self.access is not Access.SCALAR:
            raise BuildError("a tensor needs at least one axis; for a number, use lang.Scalar")

    def parameter(self, name: str) -> Parameter:
        """The `ops.Parameter` that it declares under this name."""
        strides = tuple(size_symbol(f"{name}_stride{axis}") for axis in range(len(self.shape)))
        return Parameter(name, self.access, self.dtype, self.shape, strides)


def _size(size: Any) -> Size:
    if not isinstance(size, str):
        return size
    if not size.isidentifier() and not size.isdecimal():
        raise BuildError(f"{size!r} is not a name or a number; write a formula with sympy, in a tuple of sizes")
    return int(size) if size.isdecimal() else size_symbol(size)


class In(Declaration):
    """A tensor that the kernel reads."""

    access = Access.IN


class Out(Declaration):
    """A tensor of which the kernel writes every element."""

    access = Access.OUT


class InOut(Declaration):
    """A tensor that the kernel updates."""

    access = Access.INOUT


class Accumulate(Declaration):
    """A tensor that workgroups add to, with `atomic_add`."""

    access = Access.ACCUMULATE


class Scalar(Declaration):
    """A number given at launch."""

    access = Access.SCALAR

    def __init__(self, dtype: object = "f32") -> None:
        super().__init__((), dtype)


def kernel(**declarations: Declaration) -> Callable[[Callable[..., None]], KernelGraph]:
    """Decorate a function to get its tile-level graph. The kernel takes its parameters in the order declared."""
    for name, declaration in declarations.items():
        if not isinstance(declaration, Declaration):
            raise BuildError(f"declare {name} with lang.In, Out, InOut, Accumulate or Scalar, not {declaration!r}")
    parameters = tuple(declaration.parameter(name) for name, declaration in declarations.items())
    sizes = symbols_of(*(size for parameter in parameters for size in parameter.shape))
    if clashes := sizes & {MULTIPROCESSORS, *declarations}:
        raise BuildError(f"a size cannot be called {', '.join(sorted(clashes))}: the name is taken")

    def build(function: Callable[..., None]) -> KernelGraph:
        try:
            inspect.signature(function).bind(**declarations)
        except TypeError as error:
            raise BuildError(f"{function.__name__} does not take the declared parameters: {error}") from None
        trace = Trace(ops.Kernel(function.__name__, parameters))
        with trace.active():
            arguments = {
                p.name: Tensor(p) if p.is_tensor else formula(symbol(p.name, p.dtype.kind)) for p in parameters
            }
            function(**arguments)
            while trace.frames:  # a frame that stayed would keep its callers' arrays alive
                name_after_variables(trace.frames.pop(0))
            trace.close(trace.graph.root)
        fuse_assignments(trace.graph)
        tidy(trace.graph)
        trace.graph.validate()
        return trace.graph

    return build
