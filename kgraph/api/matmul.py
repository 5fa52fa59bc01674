"""GEMM in one call."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kgraph.api.graphs import pipeline_for
from kgraph.errors import ArgumentError
from kgraph.planning.gemm import IN_PLACE_INPUTS, Gemm, choose_kernel
from kgraph.planning.stage import lowered
from kgraph.runtime.arrays import Form, common_device, describe, library_of
from kgraph.runtime.calls import Call
from kgraph.targets import DEFAULT_TARGET, get_target


def matmul(
    a: Any,
    b: Any,
    alpha: float = 1,
    beta: float = 0,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    *,
    out: Any = None,
    target: str | None = None,
    tile: Sequence[int] | None = None,
    num_stages: int | None = None,
) -> Any:
    """activation(alpha * a @ b + beta * c + bias) + residual, as one kernel.

    Shapes follow `numpy.matmul`, and any strides will do. NumPy arrays run the lowered graph in the
    simulator; PyTorch and CuPy arrays on a GPU run it there, on the current stream.
    """
    if not (isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS)):
        raise ArgumentError(f"alpha and beta must be numbers, not {alpha!r} and {beta!r}")
    if beta and c is None:
        raise ArgumentError(f"beta is {beta}, but there is no c for it to scale")
    arrays, forms, addresses = [], [], []
    for name, array in (
        ("a", a),
        ("b", b),
        ("c", c if beta else None),
        ("bias", bias),
        ("residual", residual),
        ("out", out),
    ):
        if array is not None or name in ("a", "b"):
            form, address = describe(array)
            arrays.append(array)
            forms.append((name, form))
            addresses.append(address)
    sides = tuple(tile) if isinstance(tile, list) else tile
    call, result = _prepare(tuple(forms), alpha != 1, activation and str(activation), target, sides, num_stages)
    if out is None:
        library = library_of(a)
        arrays.append(out := library.empty(a, result.shape, result.dtype))
        addresses.append(library.address(out))
    scalars = ([float(alpha)] if alpha != 1 else []) + ([float(beta)] if beta else [])
    call(arrays + scalars, (*addresses, *scalars))
    return out


_NUMBERS = (int, float, numbers.Real)  # the abstract class is slow to test, so it comes last


class _Prepared(NamedTuple):
    call: Call
    result: Form


@lru_cache(1024)
def _prepare(
    described: tuple[tuple[str, Form], ...],
    scaled: bool,
    activation: str | None,
    target: str | None,
    tile: tuple[int, ...] | None,
    num_stages: int | None,
) -> _Prepared:
    forms, result = _as_batched_matrices(dict(described))
    *batch, m, n = forms["out"].shape
    terms: dict[str, Any] = {
        "alpha": 2 if scaled else 1,
        "beta": int("c" in forms),
        "bias": "bias" in forms,
        "residual": "residual" in forms,
    }
    k, dtype = forms["a"].shape[-1], forms["a"].dtype
    problem = Gemm(m, n, k, dtype, batch=tuple(batch), activation=activation, out_dtype=result.dtype, **terms)
    storage = {name: form.storage for name, form in forms.items()}
    kernel, _ = choose_kernel(problem, storage, get_target(target or DEFAULT_TARGET), tile)
    stage = lowered(kernel, pipeline_for(target, num_stages), tuple(storage.items()))
    return _Prepared(stage._call(forms, {}, IN_PLACE_INPUTS), result)


def _as_batched_matrices(forms: dict[str, Form]) -> tuple[dict[str, Form], Form]:
    """Every array as the kernel sees it, and the result as the caller does."""
    device, a, b = common_device(forms), forms["a"], forms["b"]
    shapes = f"a is {list(a.shape)} and b is {list(b.shape)}"
    if not a.shape or not b.shape:
        raise ArgumentError(f"matmul takes vectors, matrices and batches of matrices, but {shapes}")
    if a.dtype is not b.dtype:
        raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; convert one of them")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()  # a vector has none
    a, b = a if rows else a.with_new_axis(0), b if columns else b.with_new_axis(1)
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"{shapes}; the columns of a ({a.shape[-1]}) must equal the rows of b ({b.shape[-2]})")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ArgumentError(f"{shapes}; their batch axes must be equal, or 1") from None
    shape = (*batch, *rows, *columns)
    result = forms.get("out", Form.dense(device, a.dtype, shape))
    if tuple(result.shape) != shape:
        raise ArgumentError(f"out is {list(result.shape)}, but {shapes}, so it must be {list(shape)}")
    seen = {name: form.broadcast_to((*batch, *form.shape[-2:]), name) for name, form in (("a", a), ("b", b))}
    for name, form in ({**forms, "out": result}).items():
        if name not in seen and form.dtype is not result.dtype:
            raise ArgumentError(f"{name} is {form.dtype}, but must be {result.dtype}, as the output is")
        if name == "bias":
            if tuple(form.shape) != (b.shape[-1],):
                raise ArgumentError(f"bias is {list(form.shape)}, but must be [{b.shape[-1]}]: one for each column")
            seen[name] = form
        elif name not in seen:
            form = form.broadcast_to(shape, name)
            form = form if rows else form.with_new_axis(len(batch))
            seen[name] = form if columns else form.with_new_axis(len(batch) + 1)
    return seen, result
