"""Attention in one call: dense, packed and paged, and appending to a cache."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypedDict, Unpack

from kgraph.api.graphs import plan_attention
from kgraph.errors import ArgumentError
from kgraph.graph.sizes import tile_count
from kgraph.lang.formulas import Formula
from kgraph.planning import fmha
from kgraph.planning.fmha.fields import DATA_TYPES
from kgraph.planning.fmha.problem import MAX_SPLITS
from kgraph.planning.fmha.programs import traced
from kgraph.planning.fmha.sizing import MULTIPROCESSORS
from kgraph.planning.plan import Plan
from kgraph.runtime.arrays import describe, library_of

Attention = fmha.Problem

_UNCHANGED = Formula.of(lambda score, *place: score, "float")
_SHORTEST_SPLIT = 256  # keys
_TILE = 64  # rows and keys, of the kernel that streams a cache
_MOST_SPLIT_ROWS = 256  # more make the partial results cost more than they save


class Options(TypedDict, total=False):
    """The keywords of `kg.attention`, which the packed and paged calls share."""

    scale: float | None
    causal: bool | str
    window: tuple[int | None, int | None] | None
    bias: Any
    alibi_slopes: Any
    soft_cap: float | None
    sink: Any
    sink_size: int
    dropout: float
    seed: int | tuple[int, int] | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    num_splits: int | None
    return_lse: bool
    descale: tuple[float, float, float] | None
    deterministic: bool
    out: Any
    target: str | None
    tile: Sequence[int] | None
    num_stages: int | None


@dataclass(frozen=True)
class AttentionCall:
    """A problem with its forced choices and its scalars; the tensors come separately, for autograd to see."""

    problem: fmha.Problem
    choices: tuple[Any, ...]
    scalars: dict[str, Any]

    def __call__(self, **tensors: Any) -> Any:
        return _planned(self.problem, self.choices)(**tensors, **self.scalars)

    def changed(self, **fields: Any) -> AttentionCall:
        return replace(self, problem=replace(self.problem, requested_family=None, **fields))


@lru_cache(1024)
def _planned(problem: fmha.Problem, choices: tuple[Any, ...]) -> Plan:
    return plan_attention(problem, *(choices[:1] if problem.api_family == "bwd" else choices))


def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    soft_cap: float | None = None,
    sink: Any = None,
    sink_size: int = 0,
    dropout: float = 0,
    seed: int | tuple[int, int] | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    *,
    descale: tuple[float, float, float] | None = None,
    deterministic: bool = False,
    out: Any = None,
    target: str | None = None,
    tile: Sequence[int] | None = None,
    num_stages: int | None = None,
) -> Any:
    """softmax(scale * q @ k.T) @ v, for arrays of [batch, heads, length, dim]. PyTorch can differentiate it.

    `causal` is True (top-left, as in PyTorch) or "bottom_right", and `window` is (left, right).
    """
    options: Any = {name: value for name, value in locals().items() if name in Options.__annotations__}
    (batch, _, seqlen_q, _), (_, nhead_k, seqlen_k, _) = _shape("q", q, _DENSE), _shape("k", k, _DENSE)
    _shape("v", v, _DENSE)
    fields = {"batch": batch, "nhead_k": nhead_k, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k}
    return _attend({"q": q, "k": k, "v": v}, fields, options)


def attention_packed(
    q: Any,
    k: Any,
    v: Any,
    seqstart_q: Any,
    seqstart_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Unpack[Options],
) -> Any:
    """Attention over sequences packed into arrays of [tokens, heads, dim]. PyTorch can differentiate it.

    Sequence b has the tokens from `seqstart[b]` up to `seqstart[b + 1]`. The LSE is [heads, tokens].
    """
    (tokens_q, heads, _), (tokens_k, nhead_k, _) = _shape("q", q, _PACKED), _shape("k", k, _PACKED)
    depth = _shape("v", v, _PACKED)[-1]
    fields = {"batch": _shape("seqstart_q", seqstart_q, "batch+1")[0] - 1, "nhead_k": nhead_k, "is_group_mode": True}
    fields |= {
        "seqlen_q": tokens_q,
        "seqlen_k": tokens_k,
        "max_seqlen_q": max(max_seqlen_q, 1),
        "max_seqlen_k": max_seqlen_k,
    }
    tensors = {name: x.swapaxes(0, 1)[None] for name, x in (("q", q), ("k", k), ("v", v))}
    if (out := options.get("out")) is not None:
        options["out"] = out.swapaxes(0, 1)[None]
    result = _attend(
        tensors | {"seqstart_q": seqstart_q, "seqstart_k": seqstart_k}, fields, options, (tokens_q, heads, depth)
    )
    o, lse = result if options.get("return_lse") else (result, None)
    o = o[0].swapaxes(0, 1) if out is None else out
    return o if lse is None else (o, lse[0])


def attention_paged(q: Any, k: Any, v: Any, block_table: Any, seqlen_k: Any, **options: Unpack[Options]) -> Any:
    """Attention over a cache of [pages, page_size, heads, dim], for q of [batch, heads, length, dim].

    Key j of sequence b, which has `seqlen_k[b]` of them, is in page `block_table[b, j // page_size]`.
    """
    (batch, _, seqlen_q, _), (_, page_size, nhead_k, _) = _shape("q", q, _DENSE), _shape("k", k, _PAGED)
    _shape("v", v, _PAGED)
    fields = {"api_family": "fwd_pagedkv", "has_block_table": True, "has_seqlen_k": True, "page_size": page_size}
    fields |= {"batch": batch, "nhead_k": nhead_k, "seqlen_q": seqlen_q}
    fields["seqlen_k"] = _shape("block_table", block_table, "batch pages")[1] * page_size
    return _attend({"q": q, "k": k, "v": v, "block_table": block_table, "seqlen_k": seqlen_k}, fields, options)


def append_kv(
    k: Any,
    v: Any,
    k_new: Any,
    v_new: Any,
    seqlen_k: Any,
    *,
    block_table: Any = None,
    cache_batch_idx: Any = None,
    rope: str | None = None,
    q: Any = None,
    cos: Any = None,
    sin: Any = None,
    causal: bool = True,
    check_lengths: bool = True,
    target: str | None = None,
) -> None:
    """Store new tokens, of [batch, heads, length, dim], after the `seqlen_k[b]` that the cache (k, v) holds.

    With `rope`, "interleaved" or "half_rotated", the new keys are rotated, and so is q, in place: each row for
    its own position if `causal`, else all for the first new one. `seqlen_k` is left as it is.
    """
    batch, nhead_k, new, depth = _shape("k_new", k_new, _DENSE)
    rotary = {"q": q, "cos": cos, "sin": sin}
    if wrong := [name for name, x in rotary.items() if (x is None) != (rope is None)]:
        raise ArgumentError(
            f"rope, q, cos and sin go together, but rope is {rope!r} and {wrong[0]} is {'missing' if rope else 'given'}"
        )
    _, nhead_q, seqlen_q, _ = _shape("q", q, _DENSE) if rope else (0, nhead_k, 0, 0)
    fields: dict[str, Any] = {
        "batch": batch,
        "nhead_q": nhead_q,
        "nhead_k": nhead_k,
        "seqlen_q": seqlen_q,
        "seqlen_k": new,
    }
    fields |= {"hdim_q": depth, "hdim_v": _shape("v_new", v_new, _DENSE)[-1], "data_type": _data_type(k_new, None)}
    fields |= {"has_block_table": block_table is not None, "has_cache_batch_idx": cache_batch_idx is not None}
    if block_table is not None:
        fields["page_size"] = _shape("k", k, _PAGED)[1]
    if rope:
        fields |= {
            "rope_type": rope,
            "rotary_dim": 2 * _shape("cos", cos, "positions pairs")[1],
            "mask_type": int(causal),
        }
    tensors = {"k": k, "v": v, "k_new": k_new, "v_new": v_new, "seqlen_k": seqlen_k, **rotary}
    tensors |= {"block_table": block_table, "cache_batch_idx": cache_batch_idx}
    call = AttentionCall(fmha.Problem(api_family="fwd_appendkv", **fields), (target,), {"check_lengths": check_lengths})
    call(**{name: x for name, x in tensors.items() if x is not None})


_DENSE, _PACKED, _PAGED = "batch heads length dim", "tokens heads dim", "pages page_size heads dim"


def _shape(name: str, array: Any, axes: str) -> tuple[int, ...]:
    shape = tuple(describe(array)[0].shape)
    if len(shape) != len(axes.split()):
        raise ArgumentError(f"{name} must be [{', '.join(axes.split())}], not {list(shape)}")
    return shape


def _data_type(q: Any, out: Any) -> str:
    dtypes = tuple(describe(x)[0].dtype for x in (q, q if out is None else out))
    for name, pair in DATA_TYPES.items():
        if pair == dtypes:
            return name
    known = ", ".join(f"{inputs} to {result}" for inputs, result in DATA_TYPES.values())
    raise ArgumentError(f"attention cannot take {dtypes[0]} and give {dtypes[1]}; it has {known}")


def _mask_fields(causal: bool | str, window: Any) -> dict[str, Any]:
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ArgumentError(f"causal is {causal!r}, but must be True, False or 'bottom_right'")
    if window is None:
        return {"mask_type": causal if isinstance(causal, str) else int(causal)}
    if not (isinstance(window, tuple | list) and len(window) == 2 and all(isinstance(s, int | None) for s in window)):
        raise ArgumentError(f"window is {window!r}, but must be (left, right); None or -1 leaves a side open")
    left, right = (-1 if side is None else side for side in window)
    mask = causal if isinstance(causal, str) else "top_left" if causal else "window_generic"
    return {"mask_type": mask, "window_size_left": left, "window_size_right": 0 if causal else right}


def _attend(
    tensors: dict[str, Any], fields: dict[str, Any], options: Options, packed_shape: tuple[int, ...] = ()
) -> Any:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise ArgumentError(f"attention has no option {', '.join(sorted(unknown))}")
    get: Any = options.get
    q, out, scale, dropout = tensors["q"], get("out"), get("scale"), get("dropout", 0)
    tensors |= {name: get(name) for name in ("bias", "alibi_slopes", "sink") if get(name) is not None}
    if {"bias", "alibi_slopes"} <= tensors.keys():
        raise ArgumentError("bias and alibi_slopes cannot both be given; add one of them in a score_mod")
    scalars = {name: get(name) for name in ("scale", "soft_cap") if get(name) is not None}
    scalars |= dict(zip(("q_descale", "k_descale", "v_descale"), get("descale") or (), strict=False))
    if dropout:
        scalars |= {"p_drop": dropout, "seed": _seed(q) if get("seed") is None else get("seed")}
    fields |= _mask_fields(get("causal", False), get("window"))
    problem = fmha.Problem(
        **fields,
        data_type=_data_type(q, out),
        nhead_q=q.shape[1],
        hdim_q=q.shape[-1],
        hdim_v=tensors["v"].shape[-1],
        bias_type="elementwise" if "bias" in tensors else "alibi" if "alibi_slopes" in tensors else "no_bias",
        qscale_type="pertensor" if get("descale") else "no_scale",
        has_logits_soft_cap="soft_cap" in scalars,
        has_lse=get("return_lse", False),
        has_dropout=bool(dropout),
        has_sink_logit="sink" in tensors,
        sink_size=get("sink_size", 0),
        is_deterministic=get("deterministic", False),
        score_mod=traced(get("score_mod"), True)
        or (_UNCHANGED if isinstance(scale, int | float) and scale <= 0 else None),
        mask_mod=traced(get("mask_mod"), False),
    )
    if not problem.batch or not problem.nhead_q:
        return _empty_results(problem, q, out)
    tile = get("tile")
    call = AttentionCall(
        _with_splits(problem, get("num_splits")), (get("target"), tile and tuple(tile), get("num_stages")), scalars
    )
    if any(getattr(x, "requires_grad", False) for x in tensors.values()):
        from kgraph.api.autograd import differentiable_attention, wants_gradients

        if wants_gradients():
            return differentiable_attention(call, tensors, out)
    if out is None and packed_shape:  # so that the result is contiguous in the caller's order
        library_of(q).clear(out := library_of(q).empty(q, packed_shape, describe(q)[0].dtype))
        out = out.swapaxes(0, 1)[None]
    return call(**tensors, o=out)


def _empty_results(problem: fmha.Problem, q: Any, out: Any) -> Any:
    library, rows = library_of(q), tuple(q.shape[:-1])
    o = library.empty(q, (*rows, problem.hdim_v), describe(q)[0].dtype) if out is None else out
    return (o, library.empty(q, rows, DATA_TYPES["fp32"][0])) if problem.has_lse else o


def _seed(q: Any) -> int:
    """PyTorch's users expect torch.manual_seed to govern dropout."""
    return int(sys.modules["torch"].randint(2**62, ())) if hasattr(q, "requires_grad") else secrets.randbits(64)


def _with_splits(problem: fmha.Problem, splits: int | None) -> fmha.Problem:
    if splits is not None and not isinstance(splits, int):
        raise ArgumentError(f"num_splits is {splits!r}, but must be an int")
    if splits is None or splits < 1:
        problem.check()
        group = problem.nhead_q // problem.nhead_k
        splits = (
            1
            if problem.has_dropout
            else _usual_splits(problem.batch * problem.nhead_k, group * problem.eff_q, problem.eff_k)
        )
    if splits == 1:
        return problem
    return replace(problem, api_family="fwd_splitkv", requested_family=None, num_splits=splits)


def _usual_splits(groups: int, rows: int, keys: int) -> int:
    """As many as fill the GPU once. Unlike `fmha.num_splits` this heeds the keys, so that splits are whole tiles."""
    workgroups, tiles = groups * tile_count(max(rows, 1), _TILE), tile_count(keys, _TILE)
    most = min(2 * MULTIPROCESSORS // workgroups, keys // _SHORTEST_SPLIT, MAX_SPLITS)
    return tile_count(tiles, tile_count(tiles, most)) if most > 1 and rows <= _MOST_SPLIT_ROWS else 1
