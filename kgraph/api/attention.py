"""Attention in one call: dense, packed and paged, and appending to a cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from kgraph.api.attention_call import AttentionCall, Options, attend, data_type_of
from kgraph.errors import ArgumentError
from kgraph.planning import fmha
from kgraph.runtime.arrays import describe

Attention = fmha.Problem

_DENSE, _PACKED, _PAGED = "batch heads length dim", "tokens heads dim", "pages page_size heads dim"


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
    return attend({"q": q, "k": k, "v": v}, fields, options)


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
    result = attend(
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
    return attend({"q": q, "k": k, "v": v, "block_table": block_table, "seqlen_k": seqlen_k}, fields, options)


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
    fields |= {"hdim_q": depth, "hdim_v": _shape("v_new", v_new, _DENSE)[-1], "data_type": data_type_of(k_new, None)}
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


def _shape(name: str, array: Any, axes: str) -> tuple[int, ...]:
    shape = tuple(describe(array)[0].shape)
    if len(shape) != len(axes.split()):
        raise ArgumentError(f"{name} must be [{', '.join(axes.split())}], not {list(shape)}")
    return shape
