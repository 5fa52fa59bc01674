"""Tensors in global memory: loads and stores, and the index edges that address them."""

from __future__ import annotations

from typing import Any

from kgraph.errors import BuildError
from kgraph.graph import dims, edges, ops
from kgraph.graph.expr import Expr, as_expr, cast
from kgraph.graph.parameters import Access, Parameter
from kgraph.lang.control import Span
from kgraph.lang.trace import current
from kgraph.lang.values import Shape, Value, as_value, broadcast

_MIRRORS = {edges.Split: edges.Join, edges.Tile: edges.Flatten, edges.PassThrough: edges.PassThrough}


class Tensor:
    """A kernel's tensor parameter. Index it with one Span, integer or `:` for each axis.

    Two spans give a tile, one gives a single row, and none a scalar. Elements outside the tensor are masked.
    """

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self.shape, self.dtype = parameter.shape, parameter.dtype

    def __getitem__(self, key: Any) -> Value:
        return self.load(key)

    def load(self, key: Any, fill: float = 0) -> Value:
        """`tensor[key]`, where masked elements read as `fill`."""
        if self._parameter.access is Access.ACCUMULATE:
            raise BuildError(f"{self._parameter.name} only takes atomic_add; declare it lang.InOut to read it")
        user, shape = self._address(key, storing=False)
        result = Value.allocate(shape, self.dtype, f"{self._parameter.name}_{'tile' if shape else 'value'}")
        masked = cast(as_expr(fill), self.dtype)
        if shape:
            current().emit(ops.LoadTiled(fill=masked), user=user, tile=result.stored())
        else:
            current().emit(ops.LoadVGPR(fill=masked), user=user, vgpr=result.stored())
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._parameter.access not in (Access.OUT, Access.INOUT):
            raise BuildError(f"to store to {self._parameter.name}, declare it lang.Out or lang.InOut")
        self._store(key, as_value(value), atomic=False)

    def atomic_add(self, key: Any, value: Any) -> None:
        """Add `value` to `tensor[key]`, safely among workgroups."""
        if self._parameter.access is not Access.ACCUMULATE:
            raise BuildError(f"to add to {self._parameter.name} atomically, declare it lang.Accumulate")
        self._store(key, as_value(value), atomic=True)

    def _store(self, key: Any, value: Value, atomic: bool) -> None:
        user, shape = self._address(key, storing=True)
        if shape and shape[0] == 1 and value.shape == shape[::-1]:
            value = value.T  # a column, such as a row reduction's result, goes to a vector
        if broadcast(shape, value.shape) != shape:
            raise BuildError(f"cannot store a value of shape {value.shape} to {shape} of {self._parameter.name}")
        if (value.shape, value.dtype) != (shape, self.dtype):
            value = Value.computed(cast(value.expr, self.dtype), shape, self.dtype)
        if shape:
            current().emit(ops.StoreTiled(atomic=atomic), user=user, tile=value.stored())
        else:
            current().emit(ops.StoreVGPR(atomic=atomic), user=user, vgpr=value.stored())

    def _indices(self, key: Any) -> list[Span | Value]:
        name, indices = self._parameter.name, key if isinstance(key, tuple) else (key,)
        if len(indices) != len(self.shape):
            raise BuildError(f"{name} has {len(self.shape)} axes, but is indexed with {len(indices)}")
        checked: list[Span | Value] = []
        for index, size in zip(indices, self.shape, strict=True):
            if isinstance(index, slice):
                if index != slice(None) or not isinstance(size, int):
                    raise BuildError(f"`:` takes a whole axis of fixed size; for {name}, use lang.Span(start, size)")
                index = Span(0, size)
            checked.append(index if isinstance(index, Span) else Span(index, 1).start)
        if sum(isinstance(index, Span) for index in checked) > 2:
            raise BuildError(f"a tile has two axes, so {name} can be indexed with two spans at most")
        return checked

    def _address(self, key: Any, storing: bool) -> tuple[int, Shape]:
        """User -Split-> SubDimension -Tile-> (MacroTileNumber, MacroTileIndex); a store is the mirror image."""
        indices = self._indices(key)
        chain = _Chain(storing)
        coordinates = chain.coordinates
        user = coordinates.add(dims.User(self._parameter.name))
        axes = [
            coordinates.add(dims.SubDimension(axis, size=size, stride=stride))
            for axis, (size, stride) in enumerate(zip(self.shape, self._parameter.strides, strict=True))
        ]
        chain.link(edges.Split, user, axes)
        spans = [(axis, index) for axis, index in zip(axes, indices, strict=True) if isinstance(index, Span)]
        for axis, index in zip(axes, indices, strict=True):
            if isinstance(index, Value):
                chain.bind(axis, index.expr)
        shape = (1, *(span.size for _, span in spans))[-2:] if spans else ()
        places = [coordinates.add(dims.MacroTileIndex(axis, size=size)) for axis, size in enumerate(shape)]
        for (axis, span), place in zip(spans, places[2 - len(spans) :], strict=True):
            chain.span(axis, span, place)
        if places:
            coordinates.add(edges.Axes(), places, [user])
        return user, shape


class _Chain:
    def __init__(self, mirrored: bool) -> None:
        self.coordinates, self.mirrored = current().graph.coordinates, mirrored

    def link(self, kind: type[edges.IndexEdge], whole: int, parts: list[int]) -> None:
        if self.mirrored:
            self.coordinates.add(_MIRRORS[kind](), parts, [whole])
        else:
            self.coordinates.add(kind(), [whole], parts)

    def bind(self, dimension: int, index: Expr) -> None:
        if index.op == "ref":
            self.link(edges.PassThrough, dimension, [index.data])
            return
        sources = index.refs
        formula = index.substitute({tag: edges.operand(number) for number, tag in enumerate(sources)})
        self.coordinates.add(edges.Lookup(formula), [dimension], sources)

    def span(self, axis: int, span: Span, place: int) -> None:
        start = span.start.expr
        if start.constant == 0:
            self.link(edges.PassThrough, axis, [place])
        elif (start % span.size).constant == 0:
            number = self.coordinates.add(dims.MacroTileNumber(self.coordinates[place].dim))
            self.link(edges.Tile, axis, [number, place])
            self.bind(number, start // span.size)
        else:
            origin = self.coordinates.add(dims.Adhoc("origin"))
            self.coordinates.add(edges.Lookup(edges.operand(0) + edges.operand(1)), [axis], [origin, place])
            self.bind(origin, start)
