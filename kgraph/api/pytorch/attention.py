"""Attention as an operator, with its gradients; and appending to a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kgraph.api.attention_tables import MODS, attend, fill_gradients, has_heads_together, repeat_of
from kgraph.api.pytorch import batching
from kgraph.api.pytorch.operator import (
    Arguments,
    InPlaceOperator,
    Operator,
    autocast,
    delivered,
    refuse_gradient,
    repeating,
    require_tensors,
    with_own_out,
)
from kgraph.errors import ArgumentError
from kgraph.runtime.arrays import ArraySpec
from kgraph.runtime.pytorch import is_tracked
from kgraph.runtime.repeats import repeated
from kgraph.settings import NUMBERS, flag, integer

_DESCALES = ("descale 0", "descale 1", "descale 2")  # a setting cannot hold tensors


def call(t: Arguments) -> Any:
    require_tensors(t, "q", "k", "v", "seqstart_q", "seqstart_k", "block_table", "seqlen_k")
    extras: Arguments = {}
    for name in MODS:
        if t.get(name) is not None:
            from kgraph.api.pytorch.mods import as_arguments  # it imports TorchDynamo, which takes a second

            extras = {**extras, **as_arguments(name, t[name])}
    has_gradient, out = is_tracked(*t.values(), *extras.values()), t.get("out")
    return_lse = flag("return_lse", t.get("return_lse"))
    if has_gradient:
        _check_differentiable(t, is_tracked(t.get("alibi_slopes")))
    elif torch._C._are_functorch_transforms_active():  # torch.vmap hides whether one is wanted
        has_gradient = torch.is_grad_enabled()
    descale = t.get("descale")
    if isinstance(descale, tuple | list) and len(descale) == 3 and isinstance(descale[1], torch.Tensor):
        refuse_gradient("attention", {"descale requires one": is_tracked(*descale)})
        extras = {**extras, "descale": None, **{name: descale[number] for number, name in enumerate(_DESCALES)}}
    if isinstance(t.get("dropout"), NUMBERS) and t["dropout"] and t.get("seed") is None:
        extras["seed"] = torch.randint(2**62, (), device="cpu")  # a tensor, so that a compiled graph draws it afresh
    o, *lse = _ATTENTION({**autocast(t, "q", "k", "v", "bias"), **extras, "return_lse": has_gradient or return_lse})
    return (delivered(o, out), *lse) if return_lse else delivered(o, out)


def tracked(specs: dict[str, ArraySpec], t: Arguments) -> Any:
    flag("return_lse", t.get("return_lse"))
    if "alibi_slopes" in specs or "out" in specs or any(spec.dtype.bytes == 1 for spec in specs.values()):
        return None
    t = t | {"return_lse": True}
    others = {name: x for name, x in t.items() if name != "deterministic"}
    names, settings = (*specs, "o", "lse", "do", "dlse", "deterministic", *others), tuple(others.values())

    def gradients(saved: Sequence[Any], grads: Sequence[Any]) -> Any:
        repeatable = t.get("deterministic") or torch.are_deterministic_algorithms_enabled()
        return grads[0] is not None and repeated(repeat_of, names, (*saved, *grads, repeatable, *settings), None, True)

    return _ATTENTION.tracked(repeat_of, specs, t, gradients if len(specs) == 3 else None)


def _check_differentiable(t: Arguments, wants_slopes: bool) -> None:
    obstacles = {"out= is given": t.get("out") is not None, "the keys are paged": "block_table" in t}
    obstacles["the inputs have 8 bits"] = 1 in (t["q"].itemsize, t["k"].itemsize)
    obstacles["alibi_slopes requires one"] = wants_slopes
    refuse_gradient("attention", obstacles)


def call_append(t: Arguments) -> None:
    for name, value in t.items():
        if is_tracked(value):
            raise ArgumentError(
                f"append_kv has no gradient, but {name} requires one; detach it, or use torch.no_grad()"
            )
    _APPEND(t)


def _plain(t: Arguments) -> Arguments:
    seed = {"seed": integer("seed", t["seed"])} if isinstance(t.get("seed"), torch.Tensor) else {}
    if _DESCALES[0] in t:
        t = t | {"descale": [t.get(name) for name in _DESCALES]}
    if t.keys().isdisjoint(MODS):
        return t | seed
    from kgraph.api.pytorch.mods import from_arguments

    mods = {name: from_arguments(name, t) for name in MODS if name in t}
    return {name: x for name, x in t.items() if name.partition(" ")[0] not in mods} | seed | mods


def _run(t: Arguments) -> list[Any]:
    results = attend(with_own_out(_plain(t)))
    return [x.detach() for x in (results if t["return_lse"] else [results])]  # autograd forbids writing to a view


def _describe(t: Arguments) -> list[Any]:
    q, is_packed = t["q"], "seqstart_q" in t
    if q.shape[-1] != t["k"].shape[-1] or t["k"].shape[:-1] != t["v"].shape[:-1]:
        raise ArgumentError(f"attention cannot take {', '.join(f'{x} of {list(t[x].shape)}' for x in 'qkv')}")
    order = (0, 2, 1, 3) if not is_packed and has_heads_together(q.shape, q.stride()) else tuple(range(q.ndim))
    o = torch.empty_permuted((*q.shape[:-1], t["v"].shape[-1]), order, dtype=q.dtype, device=q.device)
    lse = q.new_empty(q.shape[1::-1] if is_packed else q.shape[:-1], dtype=torch.float32)
    return [torch.empty_like(t["out"]) if "out" in t else o, lse][: 1 + t["return_lse"]]


def _gradients(t: Arguments, results: Sequence[Any], grads: Sequence[Any], wanted: set[str]) -> dict[str, Any]:
    _check_differentiable(t, "alibi_slopes" in wanted)
    (o, lse), (do, dlse) = results, grads
    t = t | {"o": o, "lse": lse, "do": torch.zeros_like(o) if do is None else do, "dlse": dlse}
    t["has_dbias"] = "bias" in wanted
    t["deterministic"] = t.get("deterministic") or torch.are_deterministic_algorithms_enabled()
    t["dcaptured"] = sorted(name for name in wanted if name.startswith("score_mod ")) or None
    return dict(zip(_differentiated(t), _BACKWARD(t), strict=True))


def _differentiated(t: Arguments) -> list[str]:
    return ["q", "k", "v", *["bias"] * t["has_dbias"], *["sink"] * ("sink" in t), *(t.get("dcaptured") or ())]


def _empty_gradients(t: Arguments) -> list[Any]:
    """Those of q, k and v keep their layouts, unless their rows are not contiguous."""
    keeps = [name for name in "qkv" if t[name].stride(-1) == 1]
    return [torch.empty_like(t[x]) if x in keeps else t[x].new_empty(t[x].shape) for x in _differentiated(t)]


def _run_backward(t: Arguments) -> list[Any]:
    gradients = _empty_gradients(t)
    if not t["o"].numel():
        return [x.zero_() for x in gradients]
    if "seqstart_q" in t:
        torch._foreach_zero_(gradients[:3])  # no kernel writes to a token that is in no sequence
    do = t["do"] if t["do"].stride(-1) == 1 else t["do"].contiguous()  # the gradient of a sum is a broadcast scalar
    rows = {"o": t["o"], "do": do, "dq": gradients[0], "dk": gradients[1], "dv": gradients[2]}
    repeatable = torch.are_deterministic_algorithms_enabled() or t.get("deterministic")
    if not fill_gradients(_plain(t) | rows | {"deterministic": repeatable}):
        _fill_by_plan(t, rows, gradients[3:])
    return gradients


def _fill_by_plan(t: Arguments, rows: Arguments, others: list[Any]) -> None:
    from kgraph.api.attention_call import as_batch, call_for
    from kgraph.api.attention_mods import with_traced_score_mod

    arrays, dcaptured = with_traced_score_mod(plain := _plain(t)), t.get("dcaptured", ())
    forward, tensors = call_for(plain, is_backward=True)
    repeatable = forward.problem.is_deterministic or torch.are_deterministic_algorithms_enabled()
    wanted = {"has_dbias": t["has_dbias"], "has_dlse": "dlse" in t, "is_deterministic": repeatable}
    # A tensor that is captured under two names gets all of its gradient under one.
    captured = {number: name for name in dcaptured for number, array in enumerate(arrays) if array is t[name]}
    backward = forward.changed(api_family="bwd", num_splits=1, dcaptured=tuple(captured), **wanted)
    sums = {name: t[name] for name in ("lse", "dlse") if name in t}
    if forward.problem.is_group_mode:
        rows, sums = {name: as_batch(x) for name, x in rows.items()}, {name: x[None] for name, x in sums.items()}
    names = _differentiated(t)[3:]
    made = [name for name in names if name not in dcaptured] + list(captured.values())
    found = dict(zip(made, backward(**tensors, **rows, **sums)[3:], strict=True))
    for name, gradient in zip(names, others, strict=True):
        gradient.copy_(found[name].sum_to_size(gradient.shape) if name in found else 0)


def _append(t: Arguments) -> None:
    from kgraph.api.attention_call import append

    append(t)


_SHORTCUTS: dict[str, Any] = {"batched": batching.attention, "repeated": repeating(repeat_of)}
_ATTENTION = Operator("attention", _run, _describe, _gradients, keeps_results=True, materializes=False, **_SHORTCUTS)
_BACKWARD = Operator("attention_backward", _run_backward, _empty_gradients, **_SHORTCUTS)
_APPEND = InPlaceOperator("append_kv", _append, written=("k", "v", "q"))
