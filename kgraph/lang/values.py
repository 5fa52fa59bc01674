"""Tiles and scalars, with NumPy's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kgraph.dtypes import ARITHMETIC, TENSOR_DTYPES, DType, as_dtype
from kgraph.errors import BuildError
from kgraph.graph import dims, ops
from kgraph.graph.expr import Expr, apply, as_expr, cast, position, typed_ref
from kgraph.graph.indexing import at_position
from kgraph.lang.trace import Trace, current

Shape = tuple[int, ...]


def _operator(op: str, *, swap: bool = False) -> Callable[..., Value]:
    return lambda *operands: elementwise(op, *(operands[::-1] if swap else operands))


def _in_place(op: str) -> Callable[[Value, Any], Value]:
    def update(self: Value, other: Any) -> Value:
        if self.storage is None:
            return elementwise(op, self, other)
        self[...] = elementwise(op, self, other)
        return self

    return update


class Value:
    """A tile, of shape (rows, columns), or a scalar, of shape (). Arithmetic gives f32, i32 or bool."""

    __array_ufunc__ = None
    _op_priority = 100.0  # makes sympy defer to the reflected operators

    def __init__(self, expr: Expr, shape: Shape, dtype: DType, storage: int | None = None) -> None:
        """A value without `storage` is a formula in coordinates and parameters, and needs no operation."""
        self.shape, self.dtype, self.storage = shape, dtype, storage
        self._expr, self._trace = expr, current()
        self._block = self._trace.block

    @classmethod
    def _allocate(cls, shape: Shape, dtype: DType, name: str = "") -> Value:
        payload = dims.MacroTile(shape, dtype=dtype, name=name) if shape else dims.VGPR(dtype, name=name)
        storage = current().graph.coordinates.add(payload)
        return cls(typed_ref(storage, dtype.kind), shape, dtype, storage)

    @classmethod
    def _computed(cls, expr: Expr, shape: Shape, dtype: DType) -> Value:
        result = cls._allocate(shape, dtype)
        current().emit(ops.Assign(expr), dest=result._stored())
        return result

    @property
    def expr(self) -> Expr:
        """Its formula, as `ops.Assign` takes one."""
        current().check_visible("a value", self._trace, self._block)
        return self._expr

    def _stored(self) -> int:
        """The dimension that holds this value."""
        expr = self.expr
        return self.storage or Value._computed(expr, self.shape, self.dtype)._stored()

    def _dimension_in(self, trace: Trace) -> int | None:
        """The one dimension that this value is, or is a multiple of."""
        terms, constant = self._expr.terms()
        (term, *others) = [*terms] or [self._expr]
        return term.data if trace is self._trace and term.op == "ref" and not (others or constant) else None

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", swap=True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", swap=True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", swap=True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _operator("div", swap=True), _in_place("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")

    def __pow__(self, power: int) -> Value:
        if not isinstance(power, int) or not 1 <= power <= 16:
            raise BuildError(
                f"a power must be an int from 1 to 16, not {power!r}; use lang.sqrt, or lang.exp and lang.log"
            )
        return self * (1 if power == 1 else self ** (power - 1))

    def __rpow__(self, base: float) -> Value:
        if not isinstance(base, int | float) or base <= 0:
            raise BuildError(f"the base of a power must be a positive number, not {base!r}")
        return elementwise("exp2", self * math.log2(base))

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return elementwise("eq", self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> bool:
        raise BuildError("a value is not known while the kernel is built; use lang.where, lang.when, &, | and ~")

    def __repr__(self) -> str:
        return f"<Value {self.dtype}{list(self.shape)}>"

    def __setitem__(self, key: Any, value: Any) -> None:
        """`x[...] = value` updates `x` in place, which is how a loop carries it from trip to trip."""
        if key is not Ellipsis or self.storage is None:
            raise BuildError("only a whole tile or scalar made by lang.full, a load or arithmetic takes `x[...] = `")
        value = as_value(value)
        if broadcast(self.shape, value.shape) != self.shape:
            raise BuildError(f"cannot put a value of shape {value.shape} into one of shape {self.shape}")
        current().emit(ops.Assign(value.expr), dest=self._stored())

    def astype(self, dtype: object) -> Value:
        """The value, rounded to another type."""
        dtype = register_dtype(dtype)
        return (Value if self.storage is None else Value._computed)(cast(self.expr, dtype), self.shape, dtype)

    @property
    def T(self) -> Value:
        """The transpose, as a copy."""
        if not self.shape:
            return self
        shape = self.shape[::-1]
        if self.storage is None:
            swapped = at_position([position(1, shape[1]), position(0, shape[0])])
            return Value(self.expr.substitute(swapped), shape, self.dtype)
        result = Value._allocate(shape, self.dtype)
        current().emit(ops.Transpose(), source=self._stored(), dest=result._stored())
        return result

    def __matmul__(self, other: Value) -> Value:
        """The tile product, summed in f32."""
        other = as_value(other)
        if not self.shape or not other.shape or self.shape[1] != other.shape[0]:
            raise BuildError(f"cannot multiply tiles of shapes {self.shape} and {other.shape}")
        if self.dtype != other.dtype or self.dtype.kind != "float":
            raise BuildError(f"a product needs one floating-point type, not {self.dtype} and {other.dtype}; use astype")
        result = Value._allocate((self.shape[0], other.shape[1]), DType.F32)
        current().emit(ops.TensorContraction(), lhs=self._stored(), rhs=other._stored(), dest=result._stored())
        return result

    def sum(self, axis: int) -> Value:
        """Reductions keep their axis, with length 1. Elements past a tensor's edge count, as what they loaded."""
        return self._reduce(ops.Combine.ADD, axis)

    def max(self, axis: int) -> Value:
        """The greatest along an axis, which keeps length 1."""
        return self._reduce(ops.Combine.MAX, axis)

    def min(self, axis: int) -> Value:
        """The least along an axis, which keeps length 1."""
        return self._reduce(ops.Combine.MIN, axis)

    def _reduce(self, combine: ops.Combine, axis: int) -> Value:
        if not self.shape or axis not in (-2, -1, 0, 1):
            raise BuildError(f"a reduction takes a tile and the axis 0 or 1, not shape {self.shape} and axis {axis}")
        source = self.astype(DType.I32) if self.dtype is DType.BOOL else self
        shape = (self.shape[0], 1) if axis % 2 else (1, self.shape[1])
        result = Value._allocate(shape, ARITHMETIC[source.dtype.kind])
        current().emit(ops.Reduce(combine, axis % 2), source=source._stored(), dest=result._stored())
        return result


def register_dtype(spelling: object) -> DType:
    dtype = as_dtype(spelling)
    if dtype not in (*TENSOR_DTYPES, DType.BOOL):
        raise BuildError(f"a value may be {', '.join(TENSOR_DTYPES)} or bool, not {dtype}")
    return dtype


def formula(expr: Expr, shape: Shape = ()) -> Value:
    return Value(expr, shape, ARITHMETIC[expr.kind or "int"])


def as_value(value: Any) -> Value:
    return value if isinstance(value, Value) else formula(as_expr(value))


def broadcast(*shapes: Shape) -> Shape:
    tiles = [shape for shape in shapes if shape]
    result = tuple(map(max, zip(*tiles, strict=True)))
    if any(size not in (1, full) for shape in tiles for size, full in zip(shape, result, strict=True)):
        raise BuildError(f"cannot broadcast tiles of shapes {' and '.join(map(str, tiles))}")
    return result


def elementwise(op: str, *operands: Any) -> Value:
    values = [as_value(operand) for operand in operands]
    return evaluated(apply(op, *(value.expr for value in values)), values)


def evaluated(expr: Expr, operands: list[Value]) -> Value:
    """An expression in `operands`, computed now if any of them could change later."""
    result = formula(expr, broadcast(*(value.shape for value in operands)))
    if all(value.storage is None for value in operands):
        return result
    return Value._computed(result.expr, result.shape, result.dtype)
