"""From a caller's arrays and options to an attention problem, and a call of its plan."""

from __future__ import annotations

import numbers
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypedDict

from kgraph.api.graphs import plan_attention
from kgraph.dtypes import DType
from kgraph.errors import ArgumentError
from kgraph.graph.sizes import tile_count
from kgraph.lang.formulas import Formula
from kgraph.planning import fmha
from kgraph.planning.fmha.fields import DATA_TYPES
from kgraph.planning.fmha.problem import MAX_SPLITS
from kgraph.planning.fmha.programs import traced
from kgraph.planning.plan import Plan
from kgraph.runtime.arrays import describe, library_of
from kgraph.runtime.driver import chosen_target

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


def data_type_of(q: Any, out: Any) -> str:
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
    if not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(isinstance(s, numbers.Integral | None) for s in window)
    ):
        raise ArgumentError(f"window is {window!r}, but must be (left, right); None or -1 leaves a side open")
    left, right = (-1 if side is None else int(side) for side in window)
    mask = causal if isinstance(causal, str) else "top_left" if causal else "window_generic"
    return {"mask_type": mask, "window_size_left": left, "window_size_right": 0 if causal else right}


def attend(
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
        data_type=data_type_of(q, out),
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
        or (_UNCHANGED if isinstance(scale, numbers.Real) and float(scale) <= 0 else None),
        mask_mod=traced(get("mask_mod"), False),
    )
    if not problem.batch or not problem.nhead_q:
        return _empty_results(problem, q, out)
    tile = get("tile")
    call = AttentionCall(
        _with_splits(problem, get("num_splits"), get("target")),
        (get("target"), tuple(tile) if isinstance(tile, list) else tile, get("num_stages")),
        scalars,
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
    return (o, library.empty(q, rows, DType.F32)) if problem.has_lse else o


def _seed(q: Any) -> int:
    """PyTorch's users expect torch.manual_seed to govern dropout."""
    return int(sys.modules["torch"].randint(2**62, ())) if hasattr(q, "requires_grad") else secrets.randbits(64)


def _with_splits(problem: fmha.Problem, splits: int | None, target: str | None) -> fmha.Problem:
    if splits is not None and not isinstance(splits, int):
        raise ArgumentError(f"num_splits is {splits!r}, but must be an int")
    if splits is None or splits < 1:
        problem.check()
        group = problem.nhead_q // problem.nhead_k
        splits = (
            1
            if problem.has_dropout
            else _usual_splits(problem.batch * problem.nhead_k, group * problem.eff_q, problem.eff_k, target)
        )
    if splits == 1:
        return problem
    return replace(problem, api_family="fwd_splitkv", requested_family=None, num_splits=splits)


def _usual_splits(groups: int, rows: int, keys: int, target: str | None) -> int:
    """As many as fill the GPU once. Unlike `fmha.num_splits` this heeds the keys, so that splits are whole tiles."""
    workgroups, tiles = groups * tile_count(max(rows, 1), _TILE), tile_count(keys, _TILE)
    most = min(2 * chosen_target(target).multiprocessors // workgroups, keys // _SHORTEST_SPLIT, MAX_SPLITS)
    return tile_count(tiles, tile_count(tiles, most)) if most > 1 and rows <= _MOST_SPLIT_ROWS else 1
