"""Tiles and scalars, with NumPy's operators."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from kgraph.dtypes import ARITHMETIC, VALUE_DTYPES, DType, as_dtype, promoted
from kgraph.errors import BuildError
from kgraph.graph import dims, ops
from kgraph.graph.expr import Expr, apply, as_expr, cast, digits_of, is_wrap, position, typed_ref
from kgraph.graph.indexing import at_position, positions
from kgraph.lang.aliases import Identity
from kgraph.lang.axes import Place, Shape, broadcast, checked_axis, flat, indices_of, ravel, reshaped, sliced, unravel
from kgraph.lang.trace import Region, Trace, current

_KINDS = ("bool", "int", "float")


def _operator(op: str, *, swap: bool = False) -> Callable[..., Value]:
    return lambda *operands: elementwise(op, *(operands[::-1] if swap else operands))


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[Value, Any], Value]:
    """As in NumPy, a tile is updated under all its names, and a scalar is replaced unless it is from lang.full."""

    def update(self: Value, other: Any) -> Value:
        result = function(self, other)
        if not (self.shape or self._is_updated_in_place):
            keeps_type = self.dtype.bits < 32 and result.dtype.kind == self.dtype.kind and not result.shape
            return result.astype(self.dtype) if keeps_type else result
        widens = _KINDS.index(result.dtype.kind) > _KINDS.index(self.dtype.kind)
        if self.storage is None and (widens or result.shape != self.shape):
            return result
        if widens:
            raise BuildError(f"an update gives {result.dtype}, which {self.dtype} cannot hold; write `x = x / y`, say")
        if self.storage is None and self._block is current().block and result.dtype is self.dtype:
            self._check_aliases()
            vars(self).update(vars(result))
        else:
            self[...] = result
        return self

    return update


class Value:
    """A tile, of two axes or more, or a scalar, of shape (). Arithmetic gives f32, i32, i64, u32 or bool."""

    __array_ufunc__ = __iter__ = None
    _op_priority = 100.0  # makes sympy defer to the reflected operators
    _is_updated_in_place = False  # of a scalar
    _last_read = 0
    _carrier: object = None  # the loop or branch whose variable it is

    def __init__(self, expr: Expr, shape: Shape, dtype: DType, storage: int | None = None) -> None:
        """A value without `storage` is a formula in coordinates and parameters, and needs no operation."""
        self.shape, self.dtype, self.storage = shape, dtype, storage
        self._expr, self._trace = expr, current()
        self._block = self._trace.block
        self._wraps = storage is not None and dtype.kind == "int"  # at 32 bits; an index does not

    @classmethod
    def _allocate(cls, shape: Shape, dtype: DType, name: str = "") -> Value:
        payload = dims.MacroTile(flat(shape), dtype=dtype, name=name) if shape else dims.VGPR(dtype, name=name)
        storage = current().graph.coordinates.add(payload)
        limits = dtype.limits if dtype.kind == "int" else ()
        return Value(typed_ref(storage, dtype.kind, *limits), shape, dtype, storage)

    @classmethod
    def _computed(cls, expr: Expr, shape: Shape, dtype: DType) -> Value:
        result = cls._allocate(shape, dtype)
        current().emit(ops.Assign(expr), dest=result._stored())
        return result

    @property
    def expr(self) -> Expr:
        """Its formula, as `ops.Assign` takes one."""
        trace = current()
        trace.check_visible(self._trace, self._block)
        self._last_read = trace.reads = trace.reads + 1
        return self._expr

    @cached_property
    def _identity(self) -> Identity:
        return Identity(self._block)

    def _check_aliases(self) -> None:
        if self._identity.aliases:
            from kgraph.lang.carrying import check_aliases

            check_aliases(self)

    def _stored(self) -> int:
        """The dimension that holds this value."""
        expr = self.expr
        return self.storage or Value._computed(expr, self.shape, self.dtype)._stored()

    def _frozen(self) -> Value:
        """A copy that later updates leave alone."""
        if self.storage is None:
            return self
        copy, trace = Value._computed(self.expr, self.shape, self.dtype), current()
        trace.copies += filter(None, [trace.block.last])
        return copy

    def _give_registers(self, block: Region) -> None:
        """Make a formula a variable, in time for a block inside its own."""
        if self.storage is None:
            (outermost,) = (inner for inner in block.outwards() if inner.parent is self._block)
            with current().ahead_of(outermost):
                vars(self).update(vars(Value._computed(self.expr, self.shape, self.dtype)))

    def _dimension_in(self, trace: Trace) -> int | None:
        """The one dimension that this value is, or is a multiple of."""
        if any(block.is_discarded for block in self._block.outwards()):
            return None
        terms, constant = self._expr.terms()
        (term, *others) = [*terms] or [self._expr]
        return term.data if trace is self._trace and term.op == "ref" and not (others or constant) else None

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", swap=True), _in_place(operator.add)
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", swap=True), _in_place(operator.sub)
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", swap=True), _in_place(operator.mul)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (operator.truediv, operator.floordiv, operator.mod))
    __iand__, __ior__, __ixor__, __ipow__ = map(_in_place, (operator.and_, operator.or_, operator.xor, operator.pow))
    __lshift__, __rlshift__, __ilshift__ = _operator("shl"), _operator("shl", swap=True), _in_place(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operator("shr"), _operator("shr", swap=True), _in_place(operator.rshift)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")

    def __xor__(self, other: Any) -> Value:
        return self != other if self.dtype is as_value(other).dtype is DType.BOOL else elementwise("xor", self, other)

    __rxor__ = __xor__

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
        if self._expr.op == "const":
            return bool(self._expr)
        raise BuildError("a value is not known while the kernel is built; use lang.where, lang.when, &, | and ~")

    def _not_a_number(self) -> NoReturn:
        raise BuildError(
            f"{self!r} is not known while the kernel is built, so Python cannot count or index with it. Use lang.loop "
            "for range, lang's functions for math's, and lang.where for a list, and lang.captured for an array"
        )

    __index__ = __int__ = __float__ = _not_a_number

    def __repr__(self) -> str:
        return f"<Value {self.dtype}{list(self.shape)}>"

    def __setitem__(self, key: Any, value: Any) -> None:
        """`x[...] = value` updates `x` in place, which is how a loop carries it from trip to trip."""
        if key is not Ellipsis or not (self.shape or self.storage):
            raise BuildError("`x[...] = ` takes a whole tile, or a scalar that has a variable; otherwise write `x = `")
        value, trace = as_value(value), current()
        if broadcast(self.shape, value.shape) != self.shape:
            raise BuildError(f"cannot put a value of shape {value.shape} into one of shape {self.shape}")
        value = value._spread_to(self.shape)
        self._check_aliases()
        if self.storage is None:
            trace.check_visible(self._trace, self._block)
            inside = list(itertools.takewhile(lambda block: block is not self._block, trace.block.outwards()))
            if loops := [block for block in inside if block.is_loop]:
                loops[-1].updated.append(self)  # earlier uses saw the formula, so that loop is recorded again
                return
            if not inside:
                vars(self).update(vars(Value._computed(value.expr, self.shape, self.dtype)))
                return
            self._give_registers(trace.block)
        converts = self.dtype is DType.BF8  # which fusing must not turn into a copy
        trace.emit(ops.Assign(value._converted(self.dtype) if converts else value.expr), dest=self._stored())

    def astype(self, dtype: object) -> Value:
        """The value, rounded to another type."""
        dtype = register_dtype(dtype)
        if self.storage is not None:
            return Value._computed(self._converted(dtype), self.shape, dtype)
        result = Value(self._converted(dtype), self.shape, dtype)
        result._wraps = dtype.kind == "int"
        return result

    def _converted(self, dtype: DType) -> Expr:
        return self.expr if dtype is self.dtype and dtype.kind != "int" else _aligned(cast(self.expr, dtype))

    @property
    def T(self) -> Value:
        """The transpose, as a copy."""
        if len(self.shape) != 2:
            return self.permute(*range(len(self.shape))[::-1]) if self.shape else self
        shape = self.shape[::-1]
        if self.storage is None:
            swapped = at_position([position(1, shape[1]), position(0, shape[0])])
            result = Value(self.expr.substitute(swapped), shape, self.dtype)
            result._wraps = self._wraps
            return result
        result = Value._allocate(shape, self.dtype)
        current().emit(ops.Transpose(), source=self._stored(), dest=result._stored())
        return result

    def __matmul__(self, other: Value) -> Value:
        """The tile product, summed in f32; or, from i8, in i32."""
        return self._product(other, ops.TensorContraction())

    def _product(self, other: Value, product: ops.TensorContraction) -> Value:
        other = as_value(other)
        if (len(self.shape), len(other.shape)) != (2, 2) or self.shape[1] != other.shape[0]:
            raise BuildError(f"cannot multiply tiles of shapes {self.shape} and {other.shape}")
        if self.dtype != other.dtype or not (self.dtype.kind == "float" or self.dtype is DType.I8):
            found = f"{self.dtype} and {other.dtype}"
            raise BuildError(f"a product needs one floating-point type, or i8, not {found}; use astype")
        result = Value._allocate((self.shape[0], other.shape[1]), self.dtype.arithmetic)
        current().emit(product, lhs=self._stored(), rhs=other._stored(), dest=result._stored())
        return result

    def sum(self, axis: int | None = None) -> Value:
        """The sum along an axis, which keeps length 1; or with none, a scalar. Masked elements count as their fill."""
        return self._reduce(ops.Combine.ADD, axis)

    def max(self, axis: int | None = None) -> Value:
        """The greatest along an axis, which keeps length 1."""
        return self._reduce(ops.Combine.MAX, axis)

    def min(self, axis: int | None = None) -> Value:
        """The least along an axis, which keeps length 1."""
        return self._reduce(ops.Combine.MIN, axis)

    def _reduce(self, combine: ops.Combine, axis: int | None) -> Value:
        if axis is None and self.shape:
            return self.reshape(flat(self.shape))._reduce(combine, 1)._reduce(combine, 0)[0, 0]
        axis, rank = checked_axis(axis, self.shape, "a reduction"), len(self.shape)
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        if rank > 2 and axis < rank - 1:
            return self.permute(*range(axis), *range(axis + 1, rank), axis)._reduce(combine, -1).reshape(shape)
        source = self.astype(DType.I32) if self.dtype is DType.BOOL else self
        result = Value._allocate(shape, source.dtype.arithmetic)
        current().emit(ops.Reduce(combine, int(axis > 0)), source=source._stored(), dest=result._stored())
        return result

    def argmax(self, axis: int) -> Value:
        """The index of the first greatest element along an axis, which keeps length 1."""
        return self._first_index_of(self.max(checked_axis(axis, self.shape, "argmax")), axis)

    def argmin(self, axis: int) -> Value:
        """The index of the first least element along an axis, which keeps length 1."""
        return self._first_index_of(self.min(checked_axis(axis, self.shape, "argmin")), axis)

    def _first_index_of(self, extreme: Value, axis: int) -> Value:
        """Or 0, if all the elements are NaN."""
        length = self.shape[axis]
        return elementwise("where", self == extreme, self._index(axis), length).min(axis) % length

    def cumsum(self, axis: int) -> Value:
        """Each element, added to all before it along an axis."""
        from kgraph.lang.sequences import scan

        return scan(operator.add, self, axis)

    def view(self, dtype: object) -> Value:
        """The same bits, as another type. Another width changes the length of a row; the lowest bits come first."""
        from kgraph.lang.bits import viewed

        return viewed(self, register_dtype(dtype))

    def __getitem__(self, key: Any) -> Value:
        """A copy of a part, by slices and numbers. With a number for each axis, it is a scalar."""
        if key is Ellipsis:
            return self
        shape, place = sliced(self.shape, key)
        element = self if (self.shape, shape) == ((1, 1), ()) else self._rearranged(shape or (1, 1), place)
        if shape:
            return element
        result = Value._allocate((), self.dtype)
        current().emit(ops.Extract(), source=element._stored(), dest=result._stored())
        return result

    def reshape(self, *sizes: Any) -> Value:
        """A copy with the same elements in row-major order, and any number of axes. One size may be -1."""
        shape = reshaped(self.shape, sizes)
        return self._rearranged(shape, lambda index: unravel(ravel(index, shape), self.shape))

    def permute(self, *axes: Any) -> Value:
        """A copy with its axes in this order."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [checked_axis(axis, self.shape, "permute") for axis in given]
        if sorted(order) != list(range(len(self.shape))):
            raise BuildError(f"permute takes each axis of {self!r} once, not {tuple(given)}")
        if order == [1, 0]:
            return self.T
        shape = tuple(self.shape[axis] for axis in order)
        return self._rearranged(shape, lambda index: [index[order.index(axis)] for axis in range(len(order))])

    def repeat(self, count: int, axis: int) -> Value:
        """A copy with each element `count` times in a row along an axis."""
        axis = checked_axis(axis, self.shape, "repeat")
        if not isinstance(count, int) or count < 1:
            raise BuildError(f"repeat takes a positive int, not {count!r}")
        shape = (*self.shape[:axis], self.shape[axis] * count, *self.shape[axis + 1 :])
        return self._rearranged(shape, lambda index: [*index[:axis], index[axis] // count, *index[axis + 1 :]])

    def _index(self, axis: int) -> Value:
        """Each element's index along an axis, in a shape that broadcasts to this one."""
        axis %= len(self.shape)
        shape = tuple(size if number == axis else 1 for number, size in enumerate(self.shape))
        return formula(indices_of(shape)[axis], shape)

    def _rearranged(self, shape: Shape, place: Place) -> Value:
        indices_of(self.shape)  # which refuses symbols
        *leading, column = place(indices_of(shape))
        source = ravel(leading, self.shape[:-1]), column
        if self.storage is None:
            result = Value(self.expr.substitute(at_position(source)), shape, self.dtype)
            result._wraps = self._wraps
            return result
        if flat(shape) == flat(self.shape) and source == positions(flat(shape)):
            return Value._computed(self.expr, shape, self.dtype)
        result = Value._allocate(shape, self.dtype)
        current().emit(ops.Rearrange(source), source=self._stored(), dest=result._stored())
        return result

    def _spread_to(self, shape: Shape) -> Value:
        """The graph broadcasts only over two axes, so the leading ones must be all those of `shape`, or none."""
        own = (1,) * (len(shape) - len(self.shape)) + self.shape
        if not self.shape or len(shape) < 3 or own[:-1] == shape[:-1] or flat(own)[0] == 1:
            return self
        return self._rearranged(
            (*shape[:-1], own[-1]),
            lambda index: [i * int(size > 1) for i, size in zip(index, own, strict=True)][-len(self.shape) :],
        )


def register_dtype(spelling: object) -> DType:
    dtype = as_dtype(spelling)
    if dtype not in VALUE_DTYPES:
        raise BuildError(f"a value may be {', '.join(VALUE_DTYPES)}, not {dtype}")
    return dtype


def formula(expr: Expr, shape: Shape = (), wraps: bool = False) -> Value:
    """An integer is an index, which has 64 bits if it needs them, unless it `wraps` at 32."""
    if expr.kind == "int":
        expr = _aligned(cast(expr, DType.I32 if wraps else DType.I64))
    value = Value(expr, shape, ARITHMETIC[expr.kind or "int"])
    value._wraps = wraps and expr.kind == "int"
    return value


def _aligned(expr: Expr) -> Expr:
    """An integer that has wrapped is still a multiple of a power of two, which wide accesses need to see."""
    if is_wrap(expr) and (digits := digits_of(expr.args[0], 1 << expr.data.bits)):
        base, high, low = digits
        return cast(high * base, expr.data) // base * base + low
    return expr


def as_value(value: Any) -> Value:
    if isinstance(value, Value):
        return value
    expr = as_expr(value.item() if isinstance(value, np.bool_) else value)
    if expr.kind == "int" and expr.op == "const" and cast(expr, DType.I64) is not expr:
        raise BuildError(f"{value} does not fit 64 bits; write it as a float")
    return formula(expr.rewrite(lambda leaf: current().typed(leaf) if leaf.op == "symbol" else None))


def elementwise(op: str, *operands: Any) -> Value:
    values = [as_value(operand) for operand in operands]
    shape = broadcast(*(value.shape for value in values))
    values = [value._spread_to(shape) for value in values]
    return evaluated(apply(op, *(value.expr for value in values)), values)


def evaluated(expr: Expr, operands: list[Value]) -> Value:
    """An expression in `operands`, computed now if any of them could change later."""
    shape = broadcast(*(value.shape for value in operands))
    dtype = ARITHMETIC[expr.kind or "int"]
    if expr.kind == "int":  # an index or a Python number takes the type of the others
        dtype = promoted(DType.U8, *(value.dtype for value in operands if value._wraps))
    if all(value.storage is None for value in operands) and dtype in ARITHMETIC.values():
        return formula(expr, shape, wraps=expr.op == "philox" or any(value._wraps for value in operands))
    return Value._computed(expr, shape, dtype)
