"""Attention on a GPU by a table, for the calls whose kernels depend only on shapes, settings and formulas.

The others make a problem and call its plan, in `attention_call`. Only they, and making a table, import a planner.
"""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from kgraph.api.attention_axes import has_kernel_axes
from kgraph.dtypes import DType
from kgraph.errors import KGraphError
from kgraph.runtime import dlpack
from kgraph.runtime.arrays import CPU, ArraySpec, describe, library_of, quick_spec
from kgraph.runtime.calls import Call
from kgraph.runtime.catalogue import Cell, Served, catalogued, lengths_between, rounded_up
from kgraph.runtime.repeats import REMEMBERED_CALLS, Repeat
from kgraph.runtime.tables import picker
from kgraph.settings import plain

Arguments = Mapping[str, Any]
# The axes of each array: the batch, the queries, the keys, the starts, or one whose length is part of the call's kind.
_AXES = dict.fromkeys(("q", "o", "do", "dq"), "b.q.") | dict.fromkeys(("k", "v", "dk", "dv"), "b.k.")
_AXES |= {"lse": "b.q", "dlse": "b.q", "sink": ".", "block_table": "b.", "seqlen_k": "b"}
_PAGED_AXES = _AXES | {"k": "....", "v": "...."}
_PACKED_AXES = dict.fromkeys(("q", "o", "do", "dq"), "q..") | dict.fromkeys(("k", "v", "dk", "dv"), "k..")
_PACKED_AXES |= {"lse": ".q", "dlse": ".q", "sink": ".", "seqstart_q": "s", "seqstart_k": "s"}
# Dense attention also takes these, and what its mods capture. Their lengths have no say in the choice of kernels.
_ADDED, MODS = ("bias", "alibi_slopes"), ("score_mod", "mask_mod")
_ARRAYS, _QKV, _NAME = {*_AXES, *_PACKED_AXES, *_ADDED}, frozenset("qkv"), str | None
_SOME_DROPOUT = ("dropout", 0.5, float)  # the kernels take the rate and the seed as arguments
_LONGEST = ("max_seqlen_q", "max_seqlen_k")
_SETTINGS = {"scale", "causal", "window", "soft_cap", "sink_size", "num_splits", "return_lse", "deterministic"}
_SETTINGS |= {"descale", "round_weights", "target", "tile", "num_stages"}
_PLAIN = frozenset((type(None), bool, int, float, str))
_BITS, _TILE, _LONGEST_FORESEEN = 4, 64, 16384
_USUAL_SPREAD = 4  # the longest packed sequence over the mean one, where the caller does not say


def attend(t: Arguments) -> Any:
    """The forward pass, for the arguments of `kg.attention` or of its packed or paged form."""
    if not (found := _found(t)):
        from kgraph.api.attention_call import attend_by_plan

        return attend_by_plan(t)
    (call, result, order), given, raw = found
    library = library_of(given.get("o", given["q"]))
    if result:
        given["o"] = library.empty_in_order(given["q"], result.shape, result.dtype, order)
        raw["o"] = library.address(given["o"])
        if "seqstart_q" in given:  # no kernel writes to a token that is in no sequence
            library.clear(given["o"])
        call.run(given, raw)
    else:
        library.check_writable("o", given["o"])
        call.run(given, raw)
        library.mark_written(given["o"])
    if "lse" not in given:
        return given["o"]
    return given["o"], given["lse"][0] if "seqstart_q" in given else given["lse"]


def fill_gradients(t: Arguments) -> bool:
    """The backward pass, whose arguments also have o, lse, do, dq, dk and dv. Says whether there was a table for it."""
    if found := "sink" not in t and _found(t):
        (call, _, _), given, raw = found
        call.run(given, raw)
    return bool(found)


def repeat_of(specs: dict[str, ArraySpec], settings: dict[str, Any]) -> Callable[[list[Any], list[Any]], Any] | None:
    """Of the forward pass; or of the backward pass, if there is a `do`."""
    if "out" in specs:
        specs = {"o" if name == "out" else name: spec for name, spec in specs.items()}
    if not _QKV <= specs.keys() <= _ARRAYS or "out" in settings or not _ARRAYS.isdisjoint(settings):
        return None
    if settings.get("dropout") or not settings.keys().isdisjoint(MODS):  # each call has a seed, or a trace, of its own
        return None
    if is_packed := "seqstart_q" in specs:
        if "do" in specs:
            return None
    elif "block_table" not in specs and not has_kernel_axes(specs["q"], specs["k"], specs["v"]):
        return None
    outputs = {}
    for name in "qkv" if "do" in specs else ():
        device, dtype, shape, strides, *_ = specs[name]
        if "sink" in specs or specs["do"].strides[-1] != 1 or (shape[0] > 1 and strides[0] < max(strides)):
            return None
        outputs[f"d{name}"] = ArraySpec.dense(device, dtype, shape, output_order(shape, strides))
    if not (found := _found(settings, (specs | outputs).items())):
        return None
    (call, result, _), scalars, _ = found
    repeat = Repeat.of(call, specs, {"o": result} if result else outputs, scalars, ("o",) * is_packed)
    return partial(_with_packed_lse, repeat) if is_packed and call.caller.outputs else repeat


def _with_packed_lse(repeat: Repeat, tensors: list[Any], addresses: list[Any]) -> Any:
    results = repeat(tensors, addresses)
    return results and [results[0], results[1][0].detach()]  # autograd forbids writing to a view


def _found(t: Arguments, described: Iterable[tuple[str, ArraySpec]] = ()) -> Any:
    """What `_prepared` gives, and the arguments of its call."""
    raw: dict[str, Any] = {}
    given, specs, settings, said = {}, list(described), list[Any](), [0, 0]
    for name, x in t.items():
        if x is None:
            continue
        kind = type(x)
        if name in _SETTINGS and (kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, x)))):
            settings.append((name, x, kind if kind is not tuple else tuple(map(type, x))))  # since 2.0 == 2
        elif (name := "o" if name == "out" else name) in _ARRAYS:
            given[name], (spec, raw[name]) = x, describe(x)
            specs.append((name, spec))
        elif name in _LONGEST and kind is int and x >= 0:
            said[_LONGEST.index(name)] = x
        elif name == "dropout" and kind in (bool, int, float):
            settings += [_SOME_DROPOUT] if x else []
        elif name in MODS:
            from kgraph.api.attention_mods import traced_mod

            if not (traced := traced_mod(name, t)):
                return None
            settings += traced[0]
            for key, array in traced[1].items():
                given[key], (spec, raw[key]) = array, describe(array)
                specs.append((key, spec))
        elif name != "seed" and not (name == "has_dbias" and x is False):
            return None
    if not (prepared := _prepared(tuple(specs), tuple(settings), tuple(said))):
        return None
    for name, value in prepared[0].table.defaults:
        given[name] = raw[name] = value
    if t.get("dropout"):
        from kgraph.planning.fmha.arguments import dropout_scalars

        raw |= (scalars := dropout_scalars(float(t["dropout"]), plain("seed", seed_of(t))))
        given |= scalars
    return prepared, given, raw


def seed_of(t: Arguments) -> Any:
    """PyTorch's users expect torch.manual_seed to govern dropout."""
    if t.get("seed") is not None:
        return t["seed"]
    return int(sys.modules["torch"].randint(2**62, ())) if hasattr(t["q"], "requires_grad") else secrets.randbits(64)


def output_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The result's heads and tokens lie in the same order as those of q."""
    return (0, 2, 1, 3) if has_heads_together(shape, strides) else (0, 1, 2, 3)


def has_heads_together(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return shape[1] > 1 and shape[2] > 1 and 0 < strides[1] < strides[2]


def longest(said: int, tokens: int, batch: int) -> int:
    """The length that a packed call's plan is made for. A longer sequence costs only time."""
    return max(1, min(said or _USUAL_SPREAD * -(-tokens // max(batch, 1)), tokens))


@lru_cache(REMEMBERED_CALLS)
def _prepared(
    described: tuple[tuple[str, ArraySpec], ...], settings: tuple[tuple[str, Any, Any], ...], said: tuple[int, ...]
) -> tuple[Call, ArraySpec | None, tuple[int, ...]] | None:
    """A call; and the result that must be allocated for it, if any, with the order of its axes.

    `said` has the longest packed sequences of queries and of keys, as far as the caller knows them.
    """
    specs, options = dict(described), {name: value for name, value, _ in settings}
    axes = _PACKED_AXES if "seqstart_q" in specs else _PAGED_AXES if "block_table" in specs else _AXES
    target, fixed, result, sizes = options.get("target"), [], None, {}
    if not specs.keys() >= _QKV or (q := specs["q"]).device == CPU or not isinstance(target, _NAME):
        return None
    for name, spec in described:
        if 0 in (shape := spec.shape):
            return None
        if name not in axes:
            if axes is not _AXES or (name == "bias" and spec.dtype is DType.BOOL):  # that is a mask_mod for its shape
                return None
        elif len(shape) != len(axes[name]):
            return None
        else:
            fixed.append(_fixed_lengths(axes[name])(shape))
    if axes is not _PACKED_AXES:
        order, (batch, _, queries, _), keys = output_order(q.shape, q.strides), q.shape, specs["k"].shape[2]
    elif (batch := specs["seqstart_q"].shape[0] - 1) and "seqstart_k" in specs:
        queries, keys = longest(said[0], q.shape[0], batch), longest(said[1], specs["k"].shape[0], batch)
        order, sizes = (0, 1, 2), {"max_seqlen_q": queries, "max_seqlen_k": keys}
    else:
        return None
    if "o" not in specs:
        specs["o"] = result = ArraySpec.dense(q.device, q.dtype, (*q.shape[:-1], specs["v"].shape[-1]), order)
        fixed.append(_fixed_lengths(axes["o"])(result.shape))
    cell = rounded_up(batch, _BITS), rounded_length(queries), 0 if axes is _PAGED_AXES else _rounded_keys(keys)
    seen = {name: _as_batch(spec) for name, spec in specs.items()} if sizes else specs
    make = partial(_tables, specs, seen, sizes, options, axes, cell, queries == keys > 1)
    call = catalogued(("attention", settings, *fixed), target, cell, seen, make, sizes)
    return (call, result, order) if call else None


@cache
def _fixed_lengths(axes: str) -> Callable[[Sequence[int]], tuple[int, ...]]:
    return picker([number for number, axis in enumerate(axes) if axis == "."])


def _as_batch(spec: ArraySpec) -> ArraySpec:
    """The kernels see packed tokens as one sequence."""
    if len(spec.shape) == 1:
        return spec
    if len(spec.shape) == 2:  # which already has the heads first
        return spec._replace(shape=(1, *spec.shape), strides=(0, *spec.strides))
    device, dtype, (tokens, heads, dim), (down, across, along), *rest = spec
    return quick_spec((device, dtype, (1, heads, tokens, dim), (0, across, down, along), *rest))


def _rounded_keys(length: int) -> int:
    return rounded_up(length + -length % _TILE, _BITS)


def rounded_length(length: int) -> int:
    """A few queries may share a tile with those of other heads."""
    return _rounded_keys(length) if length > _TILE else rounded_up(length, _BITS)


def _tables(
    specs: Mapping[str, ArraySpec],
    seen: Mapping[str, ArraySpec],
    sizes: Mapping[str, int],
    options: Arguments,
    axes: Mapping[str, str],
    cell: Cell,
    is_prompt: bool,
) -> Served:
    """For arrays that the kernels have `seen` so. There are none for a call that is refused: its own plan says why."""
    from kgraph.api.attention_call import at_any_length
    from kgraph.plans.tabulating import tables_near

    def call_at(cell: Cell) -> Any:
        lengths, t = dict(zip("bqk", cell, strict=True), s=cell[0] + 1), dict(options)
        t |= zip(sizes, cell[1:], strict=False)
        for name, spec in specs.items():
            own = axes.get(name, "." * len(spec.shape))
            shape = tuple(lengths.get(axis, length) for length, axis in zip(spec.shape, own, strict=True))
            t["out" if name == "o" else name] = dlpack.Array(spec.device, spec.dtype, shape, spec.strides, 0, None)
        return at_any_length(t, seen, sizes)

    batch, queries, keys = cell
    lengths = lengths_between(1, _LONGEST_FORESEEN, rounded_length if is_prompt else _rounded_keys)
    others = [(batch, length if is_prompt else queries, _rounded_keys(length)) for length in lengths if keys]
    with contextlib.suppress(KGraphError):
        return tables_near(cell, others, call_at)
    return []
