"""Matching a call's arguments to a kernel's parameters, and giving its symbols their values."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy

from kgraph.analysis.guards import Guard, assumed_of, first_unmet, measures
from kgraph.dtypes import DType
from kgraph.errors import ArgumentError, LimitError
from kgraph.graph.evaluate import evaluate
from kgraph.graph.expr import INT32_MAX, Expr, as_expr
from kgraph.graph.indexing import stride_symbols, symbols_of
from kgraph.graph.ops import Kernel
from kgraph.graph.parameters import MAX_AXIS, Access, Parameter
from kgraph.graph.sizes import Size, implied, in_terms_of, is_symbolic, solve

Sizes = Mapping[Any, Any]
"""Values for symbols, by sympy symbol or by name."""

_ALLOCATED = (Access.OUT, Access.ACCUMULATE)


def name_arguments(
    kernel: Kernel, args: Sequence[Any], keywords: Mapping[str, Any], required: Sequence[str] | None = None
) -> dict[str, Any]:
    """Arguments by parameter name, without those that are None. Just the `required` ones may be given in order.

    A captured array is among them, unless another is given in its place.
    """
    names = [parameter.name for parameter in kernel.parameters]
    if len(args) > len(names):
        raise ArgumentError(f"{_signature(kernel)} was given {len(args)} arguments")
    positional = [
        name for name in (required_arguments(kernel, {}) if required is None else required) if name not in keywords
    ]
    given = dict(zip(positional if len(args) == len(positional) else names, args, strict=False))
    if wrong := [name for name in keywords if name in given or name not in names]:
        raise ArgumentError(f"{_signature(kernel)} was given an unknown or repeated argument: {', '.join(wrong)}")
    captured = {p.name: p.capture.array for p in kernel.parameters if p.capture}
    return captured | {name: value for name, value in (given | dict(keywords)).items() if value is not None}


def match_arguments(
    kernel: Kernel, args: Sequence[Any], keywords: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Like `name_arguments`, where only outputs, captured arrays and those with `defaults` may be left out."""
    required = required_arguments(kernel, defaults)
    given = name_arguments(kernel, args, keywords, required)
    if missing := [name for name in required if name not in given]:
        raise ArgumentError(f"{_signature(kernel)} is missing {', '.join(missing)}")
    return {**defaults, **given}


def required_arguments(kernel: Kernel, defaults: Mapping[str, Any]) -> list[str]:
    return [
        p.name for p in kernel.parameters if p.access not in _ALLOCATED and p.name not in defaults and not p.capture
    ]


def _signature(kernel: Kernel) -> str:
    return f"{kernel.name}({', '.join(parameter.name for parameter in kernel.parameters)})"


def sizes_or_none(sizes: Any) -> Sizes | None:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"sizes must be a dict from symbols to integers, not {type(sizes).__name__}")
    return sizes


def refuse_unknown_sizes(kernel: str, asked: Iterable[Any], known: Collection[str]) -> None:
    if strangers := sorted(set(map(str, asked)).difference(known)):
        raise ArgumentError(f"{kernel} has no size {strangers[0]}; it has {', '.join(sorted(known))}")


def checked_scalar(parameter: Parameter, value: Any) -> int | float:
    if parameter.dtype.kind == "float" and isinstance(value, (float, numbers.Real)):  # an abstract class is slow to ask
        try:
            return float(value)
        except OverflowError:
            pass
    if isinstance(value, (int, numbers.Integral)) and -INT32_MAX - 1 <= int(value) <= INT32_MAX:
        return int(value)
    raise ArgumentError(f"{parameter.name} must be a number that fits {parameter.dtype}, not {value!r}")


def check_dtype(parameter: Parameter, dtype: DType) -> None:
    if dtype is not parameter.dtype:
        raise ArgumentError(f"{parameter.name} must be {parameter.dtype}, not {dtype}")


def check_argument(kernel: str, parameter: Parameter, given: Any) -> Any:
    """What a plan passes for a parameter: one of its own; or for a scalar, a number or a size."""
    place = f"{parameter.name} of {kernel}"
    if isinstance(given, Parameter):
        if (given.dtype, len(given.shape)) != (parameter.dtype, len(parameter.shape)):
            wanted, found = (f"{p.dtype}{list(p.shape) or ''}" for p in (parameter, given))
            raise ArgumentError(f"{place} must be {wanted}, but {given.name} is {found}")
        if parameter.is_written and not given.is_written:
            raise ArgumentError(f"{place} is written, but the plan declares {given.name} as an In")
        return given
    if parameter.is_tensor:
        raise ArgumentError(f"{place} must be one of the plan's tensors or buffers, not {type(given).__name__}")
    return given if is_symbolic(given) and as_expr(given).kind == "int" else checked_scalar(parameter, given)


def value_of(size: Any, values: Mapping[str, Any]) -> int:
    return int(evaluate(bound(size, values), values))


def bound(size: Any, values: Mapping[str, Any]) -> Expr:
    """A size as an expression, once each of its symbols is known to have a value."""
    expr = as_expr(size)
    if unbound := sorted({str(leaf.data) for leaf in expr.leaves} - values.keys()):
        raise ArgumentError(f"no argument gives {', '.join(unbound)} a value; pass sizes={{'{unbound[0]}': ...}}")
    return expr


def bind_sizes(kernel: Kernel, shapes: Mapping[str, Sequence[int]], known: Sizes) -> dict[str, Any]:
    """`known`, and the value of each symbol that is an axis of an argument. Every axis is then checked."""
    values = {str(name): value for name, value in known.items()}
    origins = dict.fromkeys(values, "the sizes given")
    declared: list[tuple[str, Expr, int]] = []
    for name, shape in shapes.items():
        parameter = kernel.parameter(name)
        if len(shape) != len(parameter.shape):
            raise ArgumentError(f"{name} must have the shape {list(parameter.shape)}, not {list(shape)}")
        pairs = zip(map(as_expr, parameter.shape), shape, strict=True)
        declared += [(f"axis {axis} of {name}", size, actual) for axis, (size, actual) in enumerate(pairs)]
    origins = {size.data: place for place, size, _ in reversed(declared) if size.op == "symbol"} | origins
    solve([(size, actual) for _, size, actual in declared], values, value_of)
    for place, size, actual in declared:
        if value_of(size, values) != actual:
            source = f"{size} = {values[size.data]}, from {origins[size.data]}" if size.op == "symbol" else size
            raise ArgumentError(f"{place} has length {actual}, but must be {source}")
    scalars = {parameter.name for parameter in kernel.parameters} | stride_symbols(kernel)
    for name, value in values.items():
        if name not in scalars and not (isinstance(value, numbers.Integral) and 0 <= int(value) <= MAX_AXIS):
            error = LimitError if isinstance(value, numbers.Integral) and int(value) > 0 else ArgumentError
            raise error(f"{name} is {value!r}, but a size must be an integer from 0 to {MAX_AXIS}")
    return values


def bind_symbols(
    kernel: Kernel, given: Mapping[str, Any], known: Mapping[str, Size], formulas: Mapping[str, Expr]
) -> dict[str, Size]:
    """As `bind_sizes`, for tensors whose shapes are formulas. Only an axis that can never agree is refused.

    `formulas` gives some of the symbols in terms of others, as a plan's problem does.
    """
    axes = [(p, axis, size, given[p.name].shape[axis]) for p in kernel.parameters for axis, size in enumerate(p.shape)]
    if not known and not formulas and all(size == length for *_, size, length in axes):
        return {}  # each symbol keeps its name
    own = symbols_of(*formulas.values())
    values = {name: size for name, size in known.items() if name not in own}
    solve([(size, length) for *_, size, length in axes], values, in_terms_of)
    values |= implied(formulas, values, known, in_terms_of)
    for p, axis, size, length in axes:
        if unknown := sorted(symbols_of(size) - values.keys()):
            raise ArgumentError(f"no shape gives {unknown[0]} of {kernel.name}; pass sizes={{'{unknown[0]}': ...}}")
        if (wanted := in_terms_of(size, values)) != length and sympy.Eq(wanted, length) is sympy.false:
            source = f"{size} = {wanted}" if wanted != size else wanted
            raise ArgumentError(
                f"axis {axis} of {given[p.name].name} has length {length}, but {kernel.name} takes it as {p.name}, "
                f"where it must be {source}"
            )
    if negative := [name for name, size in values.items() if not is_symbolic(size) and size < 0]:
        raise ArgumentError(f"{negative[0]} of {kernel.name} would be {values[negative[0]]}")
    return values


def shape_of(parameter: Parameter, values: Mapping[str, Any]) -> tuple[int, ...]:
    shape = tuple(value_of(size, values) for size in parameter.shape)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"{parameter.name} would have the shape {list(shape)}")
    return shape


def bind_strides(parameter: Parameter, shape: tuple[int, ...], values: dict[str, Any]) -> None:
    """Give the strides that are still free the tightest values that the kernel's assumptions allow."""
    contiguous, multiple = (
        parameter.storage.contiguous_axis,
        max(1, parameter.storage.alignment // parameter.dtype.bytes),
    )
    span = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != contiguous, -axis)):
        stride = as_expr(parameter.strides[axis])
        if stride.op == "symbol":
            values.setdefault(stride.data, span + -span % multiple)
        span = max(span, value_of(stride, values) * shape[axis])


def unmet_size_assumption(parameter: Parameter, shape: Sequence[int]) -> Guard | None:
    return first_unmet(assumed_of(parameter).shape, measures(parameter, shape))


def refuse_assumption(kernel: Kernel, assumption: Guard) -> ArgumentError:
    return ArgumentError(
        f"{kernel.name} was lowered on the assumption that {assumption}. Call its plan or its tile-level graph "
        "instead: those are lowered again to suit their arguments"
    )
