"""GEMM in one call."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kgraph.dtypes import MX_BLOCK, MX_DTYPES, SCALE_BLOCK, DType, usual_out_dtype
from kgraph.errors import ArgumentError
from kgraph.runtime.arrays import CPU, ArraySpec, common_device, describe, library_of
from kgraph.runtime.calls import Call, PreparedCall
from kgraph.runtime.catalogue import catalogued, rounded_tokens, rounded_up
from kgraph.runtime.pytorch import needs_operator
from kgraph.runtime.repeats import Repeat, repeated
from kgraph.settings import LIBRARY_VARIABLE, NUMBERS, flag, forced_choices, number, text

_TENSORS = ("a", "b", "scale_a", "scale_b", "c", "bias", "residual", "out")  # in a plan's order
_NAMES: tuple[str, ...] = ("a", "b", "alpha", "beta", "c", "bias", "activation", "residual", "scale_a", "scale_b")
_NAMES += ("out", "target", "tile", "num_stages", "split_k", "id", "fast_accum")
_MOST_ROWS = 2**18  # more, in tiles of 8, could pass the limit of a grid's axis
_BATCHED_BITS, _NARROWEST_TILE, _LINE = 3, 32, 128


def matmul(
    a: Any,
    b: Any,
    alpha: float = 1,
    beta: float | None = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    target: str | None = None,
    tile: Sequence[int] | None = None,
    num_stages: int | None = None,
    split_k: int | None = None,
    id: str | None = None,
    fast_accum: bool = False,
) -> Any:
    """activation(alpha * a @ b + beta * c + bias) + residual.

    Shapes follow `numpy.matmul`, and any strides will do. NumPy arrays run the lowered graph in the
    simulator; PyTorch and CuPy arrays on a GPU run it there, on the current stream. `scale_a` and `scale_b`, as for
    8-bit inputs, are numbers, or f32 arrays of one factor or of one for each row of a and each column of b;
    or for each 1 x 128 of a and each 128 x 128 of b. i8 inputs give i32, unless they have scales.
    Scales of e8m0, one for each 32 elements along K, make it MXFP8; or MXFP4, where a and b are u8 for pairs of f4.
    `c` and `beta` go together. `fast_accum` leaves the sums of 8-bit inputs to the matrix units, which keep fewer bits.
    """
    values: Any = a, b, alpha, beta, c, bias, activation, residual, scale_a, scale_b, out, target
    values += tile, num_stages, split_k, id, fast_accum
    if results := repeated(repeat_of, _NAMES, values, _tracked):
        return results[0]
    if needs_operator(a, b, c, bias, residual, scale_a, scale_b, out):
        from kgraph.api.pytorch.matmul import call

        return call(dict(zip(_NAMES, values, strict=True)))
    return multiply(*values)


def multiply(
    a: Any,
    b: Any,
    alpha: float = 1,
    beta: float | None = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    target: str | None = None,
    tile: Sequence[int] | None = None,
    num_stages: int | None = None,
    split_k: int | None = None,
    id: str | None = None,
    fast_accum: bool = False,
) -> Any:
    """`matmul` on the arrays' memory, unseen by PyTorch."""
    alpha, beta = _factors(alpha, beta, c is not None)
    if is_scaled := scale_a is not None or scale_b is not None:
        alpha, scale_a, scale_b = _scales(alpha, scale_a, scale_b)
    (spec_a, address_a), (spec_b, address_b) = describe(a), describe(b)
    arrays, specs, addresses = [a, b], [("a", spec_a), ("b", spec_b)], [address_a, address_b]
    for name, array in (
        ("scale_a", scale_a),
        ("scale_b", scale_b),
        ("c", c if beta else None),
        ("bias", bias),
        ("residual", residual),
        ("out", out),
    ):
        if array is not None:
            spec, address = describe(array)
            arrays.append(array)
            specs.append((name, spec))
            addresses.append(address)
    forced = forced_choices(tile, num_stages, split_k, id)
    settings = text("activation", activation), text("target", target), flag("fast_accum", fast_accum)
    launch, result = _prepare(tuple(specs), alpha != 1, is_scaled, *settings, *forced)
    scalars = ([alpha] if alpha != 1 else []) + ([beta] if beta else [])
    if out is None:
        library = library_of(a)
        out = library.empty(a, result.shape, result.dtype)
        launch([*arrays, out, *scalars], (*addresses, library.address(out), *scalars))
    else:
        library = library_of(out)
        library.check_writable("out", out)
        launch(arrays + scalars, (*addresses, *scalars))
        library.mark_written(out)
    return out


def repeat_of(specs: dict[str, ArraySpec], t: dict[str, Any]) -> Repeat | None:
    tensors = set(_TENSORS)
    if not {"a", "b"} <= specs.keys() <= tensors or t.keys() & tensors or ("scale_a" in specs) != ("scale_b" in specs):
        return None
    alpha, beta = _factors(t.get("alpha"), t.get("beta"), "c" in specs)
    if "c" in specs and not beta:
        return None
    settings = text("activation", t.get("activation")), text("target", t.get("target"))
    forced = forced_choices(*map(t.get, ("tile", "num_stages", "split_k", "id")))
    described = tuple((name, specs[name]) for name in _TENSORS if name in specs)
    call, result = _prepare(
        described, alpha != 1, "scale_a" in specs, *settings, flag("fast_accum", t.get("fast_accum")), *forced
    )
    scalars = ({"alpha": alpha} if alpha != 1 else {}) | ({"beta": beta} if beta else {})
    return (
        Repeat.of(call, specs, {} if "out" in specs else {"out": result}, scalars) if isinstance(call, Call) else None
    )


def _tracked(specs: dict[str, ArraySpec], t: dict[str, Any]) -> Any:
    from kgraph.api.pytorch.matmul import tracked

    return tracked(specs, t)


def _factors(alpha: Any, beta: Any, has_c: bool) -> tuple[float, float]:
    if beta is None and has_c:
        raise ArgumentError("c is given without beta; pass beta=1 to add it, or beta=0 to leave it unread")
    try:
        alpha, beta = number("alpha", alpha), 0.0 if beta is None else number("beta", beta)
    except ArgumentError as error:
        raise ArgumentError(f"alpha and beta must be numbers: {error}") from None
    if beta and not has_c:
        raise ArgumentError(f"beta is {beta}, but there is no c for it to scale")
    return alpha, beta


def _scales(alpha: float, *scales: Any) -> tuple[float, Any, Any]:
    """A number joins alpha."""
    arrays = [None if isinstance(scale, NUMBERS) else scale for scale in scales]
    if (arrays[0] is None) != (arrays[1] is None):
        raise ArgumentError("scale_a and scale_b must both be arrays, or both be numbers")
    factor = math.prod(number("a scale", scale) for scale in scales if isinstance(scale, NUMBERS))
    return alpha * factor, arrays[0], arrays[1]


@lru_cache(1024)
def _prepare(
    described: tuple[tuple[str, ArraySpec], ...],
    has_alpha: bool,
    is_scaled: bool,
    activation: str | None,
    target: str | None,
    fast_accum: bool,
    *forced: Any,
) -> tuple[PreparedCall, ArraySpec]:
    specs, result = _as_batched_matrices(dict(described), is_scaled)
    specs, settings = _with_batch_in_rows(specs), (has_alpha, activation, target, fast_accum)

    def product() -> Any:
        from kgraph.api.matmul_plans import Product

        return Product(specs, *settings)

    a, b = specs["a"], specs["b"]
    is_left_to_kgraph = forced == (None,) * len(forced) and not os.environ.get(LIBRARY_VARIABLE)
    if is_left_to_kgraph and a.device != CPU and 0 not in (*a.shape, *b.shape):
        axis, sizes = _planned_sizes(a, b.shape[-1])
        kind = "matmul", settings, axis, *[size for name, size in sizes.items() if axis and name != axis]
        if call := catalogued(kind, target, tuple(sizes.values()), specs, lambda: product().tables(sizes, axis)):
            return call, result
    return product().plan(*forced)._for_arrays(specs), result


def _planned_sizes(a: ArraySpec, n: int) -> tuple[str | None, dict[str, int]]:
    """The axis of the tokens, if b is a weight matrix; and the sizes for which the kernels are chosen.

    Tokens are the outer axis of a, which is K in the gradient of a weight matrix.
    """
    *batch, m, k = a.shape
    sizes = {"m": m, "n": n, "k": k}
    if batch:
        rounded = {name: _as_aligned(size, rounded_up(size, _BATCHED_BITS)) for name, size in sizes.items()}
        return None, rounded | {"batch": rounded_up(math.prod(batch), _BATCHED_BITS)}
    axis = "k" if a.strides[0] == 1 < min(m, a.strides[1]) else "m"
    for name, size in sizes.items():
        top = rounded_tokens(size)
        sizes[name] = top if name == axis else _as_aligned(size, min(top, size + -size % _NARROWEST_TILE))
    return axis, sizes


def _as_aligned(size: int, top: int) -> int:
    """The greatest size up to `top` whose rows cross lines of the cache as often as those of `size` do."""
    alignment = size & -size
    return top if size == top or alignment >= _LINE else top - alignment


def _with_batch_in_rows(specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
    """A batch that shares one b is one taller product, if the rows of each other matrix are evenly spaced."""
    *batch, m, _ = specs["out"].shape
    b, lengths = specs["b"], (*batch, m)
    if not batch or 0 in batch or "scale_a" in specs or any(b.strides[:-2]) or math.prod(lengths) > _MOST_ROWS:
        return specs
    merged = specs | {"b": b._replace(shape=b.shape[-2:], strides=b.strides[-2:])}
    for name, spec in specs.items():
        if name not in ("b", "bias"):
            axes = [(length, stride) for length, stride in zip(lengths, spec.strides, strict=False) if length != 1]
            if any(outer != length * inner for (_, outer), (length, inner) in itertools.pairwise(axes)):
                return specs
            shape, pitch = (math.prod(lengths), spec.shape[-1]), axes[-1][1] if axes else 0
            merged[name] = spec._replace(shape=shape, strides=(pitch, spec.strides[-1]))
    return merged


def _as_batched_matrices(specs: dict[str, ArraySpec], is_scaled: bool) -> tuple[dict[str, ArraySpec], ArraySpec]:
    """Every array as the kernel sees it, and the result as the caller does."""
    device, a, b = common_device(specs), specs["a"], specs["b"]

    def shapes() -> str:
        return f"a is {list(specs['a'].shape)} and b is {list(specs['b'].shape)}"

    if not a.shape or not b.shape:
        raise ArgumentError(f"matmul takes vectors, matrices and batches of matrices, but {shapes()}")
    if a.dtype is not b.dtype:
        raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; convert one of them")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()  # a vector has none
    a, b = a if rows else a.with_new_axis(0), b if columns else b.with_new_axis(1)
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"{shapes()}; the columns of a ({a.shape[-1]}) must equal the rows of b ({b.shape[-2]})")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(b.shape) > 2 else tuple(a.shape[:-2])
    except ValueError:
        raise ArgumentError(f"{shapes()}; their batch axes must be equal, or 1") from None
    shape = (*batch, *rows, *columns)
    result = specs.get("out", ArraySpec.dense(device, usual_out_dtype(a.dtype, is_scaled), shape))
    if tuple(result.shape) != shape:
        raise ArgumentError(f"out is {list(result.shape)}, but {shapes()}, so it must be {list(shape)}")
    seen = {name: spec.broadcast_to((*batch, *spec.shape[-2:]), name) for name, spec in (("a", a), ("b", b))}
    if "scale_a" in specs:
        seen |= _seen_scales(specs, batch, a.shape[-2], b.shape[-1], a.shape[-1])
    for name, spec in ({**specs, "out": result}).items():
        if name not in seen and spec.dtype is not result.dtype:
            raise ArgumentError(f"{name} is {spec.dtype}, but must be {result.dtype}, as the output is")
        if name == "bias":
            if tuple(spec.shape) != (b.shape[-1],):
                raise ArgumentError(f"bias is {list(spec.shape)}, but must be [{b.shape[-1]}]: one for each column")
            seen[name] = spec
        elif name not in seen:
            spec = spec.broadcast_to(shape, name)
            spec = spec if rows else spec.with_new_axis(len(batch))
            seen[name] = spec if columns else spec.with_new_axis(len(batch) + 1)
    return seen, result


def _seen_scales(specs: dict[str, ArraySpec], batch: tuple[int, ...], m: int, n: int, k: int) -> dict[str, ArraySpec]:
    """As vectors, if both can be; or else as the scales of blocks."""
    from kgraph.kernels.gemm import scale_shapes

    lines, blocks = (scale_shapes(batch, m, n, k, block) for block in (0, SCALE_BLOCK))
    mx = scale_shapes(batch, m, n, k, MX_DTYPES.get(specs["a"].dtype, MX_BLOCK), is_mx=True)
    if all(specs[name].dtype is DType.E8M0 and tuple(specs[name].shape[-2:]) == mx[name][-2:] for name in mx):
        return {name: specs[name].broadcast_to(shape, name) for name, shape in mx.items()}
    if all(specs[name].dtype is DType.F32 for name in lines):
        if len(vectors := {x: vector for x in lines if (vector := _as_vector(specs[x], *lines[x]))}) == len(lines):
            return vectors
        if all(tuple(specs[name].shape[-2:]) == shape[-2:] for name, shape in blocks.items()):
            return {name: specs[name].broadcast_to(shape, name) for name, shape in blocks.items()}
    given = " and ".join(f"{name} is {specs[name].dtype}{list(specs[name].shape)}" for name in lines)
    raise ArgumentError(
        f"{given}, but they must be f32: with 1 or {m} elements, and 1 or {n}; or, for blocks of "
        f"{SCALE_BLOCK}, {' and '.join(str(list(shape[-2:])) for shape in blocks.values())}. "
        f"MX's are e8m0: {' and '.join(str(list(shape[-2:])) for shape in mx.values())}"
    )


def _as_vector(spec: ArraySpec, length: int) -> ArraySpec | None:
    long_axes = [(size, stride) for size, stride in zip(spec.shape, spec.strides, strict=True) if size != 1]
    if [size for size, _ in long_axes] not in ([], [length]):
        return None
    return spec._replace(shape=(length,), strides=(long_axes[0][1] if long_axes else 0,))
