"""Checking an attention call's numbers and tables, before anything is written."""

from __future__ import annotations

import math
import numbers
from typing import Any

from kgraph.errors import ArgumentError
from kgraph.kernels.attention.variant import SEED_WORDS
from kgraph.planning.fmha.problem import Problem
from kgraph.runtime.arrays import library_of


def check_scalars(problem: Problem, given: dict[str, Any]) -> None:
    modified = problem.has_logits_soft_cap or problem.bias_type != "no_bias" or problem.score_mod
    scale = math.prod(given.get(name, 1) for name in ("scale", "q_descale", "k_descale"))
    if not (scale > 0 or modified):  # the plain kernel scales after masking
        raise ArgumentError(f"scale is {scale}, but must be positive; kg.attention takes any")
    if not given.get("soft_cap", 1) > 0:
        raise ArgumentError(f"soft_cap is {given['soft_cap']}, but must be positive")


def dropout_scalars(problem: Problem, p_drop: float, seed: Any) -> dict[str, Any]:
    if not (isinstance(p_drop, numbers.Real) and 0 <= p_drop < 1):
        raise ArgumentError(f"p_drop is {p_drop!r}, but must be at least 0 and below 1")
    if not problem.has_dropout:
        raise ArgumentError(f"p_drop is {p_drop}, but the problem's has_dropout is false")
    words = (*seed,) if isinstance(seed, tuple | list) else (seed, 0)
    if len(words) != 2 or not all(isinstance(word, numbers.Integral) and 0 <= word < 2**64 for word in words):
        raise ArgumentError(f"seed is {seed!r}, but dropout needs one or two integers from 0 to 2**64 - 1")
    halves = [((int(word) >> shift) + 2**31) % 2**32 - 2**31 for word in words for shift in (0, 32)]
    return dict(zip(SEED_WORDS, halves, strict=True)) | {
        "keep_threshold": int(255 * (1 - p_drop)),
        "keep_scale": 1 / (1 - p_drop),
    }


def check_append(problem: Problem, given: dict[str, Any], sizes: dict[str, Any]) -> None:
    def fetched(name: str) -> Any:
        return library_of(given[name]).fetch(given[name]).astype(int)

    cached = fetched("seqlen_k") if "seqlen_k" in given else fetched("cu_seqlen_k")[1:] - fetched("cu_seqlen_k")[:-1]
    rotated = max(sizes["Sk"], sizes["Sq"] if problem.mask_type != "no_mask" else 1) if "cos" in given else 0
    capacity = sizes["max_pages"] * problem.page_size if problem.use_paged_kv else sizes["capacity"]
    limits = [(sizes["Sk"], capacity, "the cache"), *[(rotated, sizes.get("positions"), "cos and sin")] * bool(rotated)]
    for b, length in enumerate(cached):
        for added, limit, holder in limits:
            if length < 0 or length + added > limit:
                raise ArgumentError(
                    f"seqlen_k[{b}] is {length}, and {added} more would pass the {limit} positions of {holder}"
                )
    if "block_table" in given and sizes["Sk"]:
        for b, (length, row) in enumerate(zip(cached, fetched("block_table"), strict=True)):
            used = row[length // problem.page_size : (length + sizes["Sk"] - 1) // problem.page_size + 1]
            if used.min() < 0 or used.max() >= sizes["pages"]:
                raise ArgumentError(
                    f"block_table[{b}] sends new tokens to {used.tolist()}, but there are {sizes['pages']} pages"
                )
    if "cache_batch_idx" in given:
        rows = fetched("cache_batch_idx").tolist()
        if len(set(rows)) < len(rows) or not set(rows) <= set(range(sizes["cache_batch"])):
            raise ArgumentError(
                f"cache_batch_idx is {rows}, but must be distinct rows of the {sizes['cache_batch']} in the cache"
            )
