"""Convolution in one call."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from kgraph.api.shapes import shaped
from kgraph.errors import ArgumentError, KGraphError
from kgraph.graph.parameters import Storage
from kgraph.planning.conv.problem import Conv, Direction, Layout, PerAxis
from kgraph.planning.conv.workload import NAMES
from kgraph.planning.gemm.choice import Preferences
from kgraph.planning.problems import lowered_plan, plan_problem
from kgraph.plans.execution import Execution
from kgraph.plans.tabulating import tables_near
from kgraph.runtime.arrays import CPU, ArraySpec, common_device, describe, library_of
from kgraph.runtime.calls import Call, PreparedCall
from kgraph.runtime.catalogue import Cell, Served, catalogued, lengths_between, rounded_up
from kgraph.runtime.pytorch import needs_operator
from kgraph.runtime.repeats import Repeat, repeated
from kgraph.settings import LIBRARY_VARIABLE, forced_choices, integers, text

_TENSORS = {"x", "w", "bias", "out"}
_BATCH_BITS, _IMAGE_BITS = 4, 5  # to which the sizes that choose the kernels are rounded up
_DOC = """A {rank}D {kind}, as in PyTorch: x is [batch, channels, ...] or [channels, ...], and w is {weights}.

Any strides will do, and channels-last is fastest; the result is channels-last if x or w is. NumPy arrays run the
lowered graph in the simulator, and PyTorch and CuPy arrays on their GPU. It is differentiable under PyTorch.
"""


def _function(rank: int, transposed: bool) -> Callable[..., Any]:
    def convolution(
        x: Any,
        w: Any,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        bias: Any = None,
        output_padding: PerAxis = 0,
        out: Any = None,
        target: str | None = None,
        tile: Sequence[int] | None = None,
        num_stages: int | None = None,
        split_k: int | None = None,
        id: str | None = None,
    ) -> Any:
        arguments = {"x": x, "w": w, "bias": bias, "out": out, "rank": rank, "transposed": transposed}
        arguments |= {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        arguments |= {"output_padding": output_padding, "target": target}
        arguments |= {"tile": tile, "num_stages": num_stages, "split_k": split_k, "id": id}
        if results := repeated(repeat_of, tuple(arguments), arguments.values()):
            return results[0]
        if getattr(x, "ndim", None) == rank + 2 or len((x := shaped(x)).shape) != rank + 1:
            return _call(arguments)
        y = _call({**arguments, "x": x[None], "out": None if out is None else shaped(out)[None]})
        return y[0] if out is None else out

    convolution.__name__ = convolution.__qualname__ = f"conv{'_transpose' * transposed}{rank}d"
    weights = "[in, out / groups, ...]" if transposed else "[out, in / groups, ...]"
    convolution.__doc__ = _DOC.format(rank=rank, kind=f"{'transposed ' * transposed}convolution", weights=weights)
    return convolution


conv1d, conv2d, conv3d = (_function(rank, False) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (_function(rank, True) for rank in (1, 2, 3))


def _call(t: dict[str, Any]) -> Any:
    if needs_operator(t["x"], t["w"], t["bias"], t["out"]):
        from kgraph.api.pytorch.conv import call

        return call(t)
    return forward(t)


def forward(t: Mapping[str, Any]) -> Any:
    inputs = (t["x"], t["w"]) if t.get("bias") is None else (t["x"], t["w"], t["bias"])
    forced = forced_choices(t.get("tile"), t.get("num_stages"), t.get("split_k"), t.get("id"))
    return convolve(problem_of(t), inputs, t.get("out"), text("target", t.get("target")), forced)


def repeat_of(specs: dict[str, ArraySpec], t: dict[str, Any]) -> Repeat | None:
    if not {"x", "w"} <= specs.keys() <= _TENSORS or t.keys() & _TENSORS or len(specs["x"].shape) != t["rank"] + 2:
        return None
    problem, outputs = _problem_for(specs["x"], specs["w"], t | specs, "forward"), {}
    if "out" in specs:
        specs["y"] = specs.pop("out")
    else:
        order = problem.layout[2].order(problem.rank)
        outputs["y"] = ArraySpec.dense(specs["x"].device, problem.dtype, problem.shapes["y"], order)
    forced = forced_choices(t.get("tile"), t.get("num_stages"), t.get("split_k"), t.get("id"))
    call = _prepare(problem, (*specs.values(), *outputs.values()), text("target", t.get("target")), *forced)
    return Repeat.of(call, specs, outputs, {}) if isinstance(call, Call) else None


def problem_of(t: Mapping[str, Any], direction: str = "forward") -> Conv:
    return _problem_for(describe(t["x"])[0], describe(t["w"])[0], t, direction)


def _problem_for(x: ArraySpec, w: ArraySpec, t: Mapping[str, Any], direction: str) -> Conv:
    settings = [
        t[name] if name == "padding" and isinstance(t.get(name), str) else integers(name, t.get(name))
        for name in ("stride", "padding", "dilation", "groups", "output_padding")
    ]
    has_bias = direction == "forward" and t.get("bias") is not None
    return _problem(t["rank"], t["transposed"], direction, x, w, has_bias, *settings)


def per_axis(value: Any, rank: int) -> Any:
    """As in PyTorch, one value stands for every axis, even in a tuple."""
    return value * rank if isinstance(value, tuple) and len(value) == 1 else value


def named_padding(name: str, transposed: bool, taps: Sequence[int], stride: Any, dilation: Any) -> list[int]:
    """The padding of both ends of each axis together."""
    if transposed or name not in ("same", "valid"):
        wanted = "an int, since the convolution is transposed" if transposed else "an int, 'same' or 'valid'"
        raise ArgumentError(f"padding is {name!r}, but must be {wanted}")
    if name == "valid":
        return [0] * len(taps)
    if stride not in (1, (1,) * len(taps)):
        raise ArgumentError(f"padding is 'same', which needs a stride of 1, not {stride}")
    steps = dilation if isinstance(dilation, tuple) else (dilation,) * len(taps)
    if len(steps) != len(taps) or not all(step is not None and step >= 1 for step in steps):
        raise ArgumentError(f"dilation must be at least 1, for each of {len(taps)} axes; not {dilation}")
    return [step * max(count - 1, 0) for step, count in zip(steps, taps, strict=True)]


def layouts(x: ArraySpec, w: ArraySpec) -> list[Layout]:
    """Of x, w and y. With one channel or one pixel, a tensor is in both layouts, and counts as being in y's."""

    def own(spec: ArraySpec) -> Layout | None:
        if spec.shape[1] == 1 or math.prod(spec.shape[2:]) == 1:
            return None
        return Layout.CHANNELS_LAST if spec.strides[1] == 1 else Layout.CHANNELS_FIRST

    given = own(x), own(w)
    result = Layout.CHANNELS_LAST if Layout.CHANNELS_LAST in given else Layout.CHANNELS_FIRST
    return [*(layout or result for layout in given), result]


@lru_cache(1024)
def _problem(
    rank: int, transposed: bool, direction: str, x: ArraySpec, w: ArraySpec, bias: bool, *settings: Any
) -> Conv:
    stride, padding, dilation, groups, output_padding = settings
    stride, padding, dilation, output_padding = (per_axis(x, rank) for x in (stride, padding, dilation, output_padding))
    shapes = f"x is {list(x.shape)} and w is {list(w.shape)}"
    if not len(x.shape) == len(w.shape) == rank + 2:
        raise ArgumentError(f"{shapes}, but a {rank}D convolution needs {rank + 2} axes in each; x may lack the first")
    if x.dtype is not w.dtype:
        raise ArgumentError(f"x is {x.dtype} and w is {w.dtype}; convert one of them")
    if not isinstance(groups, int) or groups < 1:
        raise ArgumentError(f"groups must be an integer of at least 1, not {groups!r}")
    if not transposed and output_padding not in (0, (0,) * rank):
        raise ArgumentError(f"output_padding is {output_padding}, but only a transposed convolution has any")
    if isinstance(padding, str):  # an odd one goes at the far end
        both = named_padding(padding, transposed, w.shape[2:], stride, dilation)
        padding, output_padding = tuple(n // 2 for n in both), tuple(n % 2 for n in both)
    c, k = (w.shape[0], w.shape[1] * groups) if transposed else (w.shape[1] * groups, w.shape[0])
    extras: dict[str, Any] = {
        "direction": direction,
        "transposed": transposed,
        "output_padding": output_padding,
        "bias": bias,
        "layout": layouts(x, w),
    }
    sizes = x.shape[0], x.shape[1], k, tuple(x.shape[2:]), tuple(w.shape[2:])
    problem = Conv(*sizes, stride, padding, dilation, groups, x.dtype, deterministic=True, **extras)
    if c != x.shape[1]:
        raise ArgumentError(f"{shapes}; in {groups} group(s), w takes {c} channels, and x has {x.shape[1]}")
    return problem


def convolve(problem: Conv, inputs: Sequence[Any], out: Any, target: str | None, forced: tuple[Any, ...] = ()) -> Any:
    """One direction, with its inputs in the plan's order."""
    if is_given := out is not None:
        library_of(out).check_writable("out", out)
    else:
        order = problem.layout["xwy".index(problem.result)].order(problem.rank)
        out = library_of(inputs[0]).empty_in_order(inputs[0], problem.shapes[problem.result], problem.dtype, order)
    specs, addresses = zip(*map(describe, (*inputs, out)), strict=True)
    _prepare(problem, specs, target, *forced)((*inputs, out), addresses)
    if is_given:
        library_of(out).mark_written(out)
    return out


@lru_cache(1024)
def _prepare(problem: Conv, given: tuple[ArraySpec, ...], target: str | None, *forced: Any) -> PreparedCall:
    x, w, y = NAMES[problem.direction]
    orders = {Direction.FORWARD: (x, w, *["bias"] * problem.bias, y), Direction.BACKWARD_DATA: (y, w, x)}
    specs = dict(zip(orders.get(problem.direction, (x, y, w)), given, strict=True))
    common_device(specs)
    for name, label, shape in ((y, "out", problem.shapes["y"]), ("bias", "bias", (problem.k,))):
        if (spec := specs.get(name)) and (spec.dtype, tuple(spec.shape)) != (problem.dtype, shape):
            raise ArgumentError(f"{label} is {spec.dtype}{list(spec.shape)}, but must be {problem.dtype}{list(shape)}")
    storage: dict[str, Storage] = {name: spec.storage for name, spec in specs.items()}
    preferences = Preferences(*forced)
    cell = rounded_up(problem.n, _BATCH_BITS), *(rounded_up(length, _IMAGE_BITS) for length in problem.size)

    def call_at(own: Cell) -> Execution:
        largest = replace(problem, n=own[0], size=own[1:])
        plan = (lowered_plan if own == cell else plan_problem)(largest, target, preferences, storage)
        sizes = {name: plan._interface.sizes[name] for name in ("C", "K", "groups")}
        return Execution(plan._with_sizes(sizes)._binding, specs, {})

    def tables() -> Served:
        batches = lengths_between(problem.n // 2, 2 * problem.n, partial(rounded_up, bits=_BATCH_BITS))
        with contextlib.suppress(KGraphError):  # the call's own plan says why
            return tables_near(cell, [(n, *cell[1:]) for n in batches if n], call_at)
        return []

    if problem.n and specs[x].device != CPU and not os.environ.get(LIBRARY_VARIABLE):
        kind = "conv", forced, *(value for name, value in vars(problem).items() if name not in ("n", "size"))
        if call := catalogued(kind, target, cell, specs, tables):
            return call
    return lowered_plan(problem, target, preferences, storage)._for_arrays(specs)
