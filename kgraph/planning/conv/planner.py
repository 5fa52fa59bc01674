"""Planning a convolution, as a product whose operands are windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from kgraph import lang
from kgraph.errors import ArgumentError, LimitError
from kgraph.graph.descriptors import LINE_BYTES
from kgraph.graph.parameters import MAX_AXIS, Storage
from kgraph.graph.sizes import Size, is_symbolic, tile_count
from kgraph.kernels.conv import GROUPS, Axis, BackwardData, BackwardWeights, ChannelsLast, Forward, Windows, spatial
from kgraph.planning.conv.problem import Conv, Direction
from kgraph.planning.gemm.choice import Wishes, choose
from kgraph.planning.gemm.launches import plan_product
from kgraph.planning.gemm.problem import FLOAT_DTYPES
from kgraph.planning.gemm.workload import Operand, Workload, straddling
from kgraph.planning.plan import Plan
from kgraph.targets.records import Target

_WINDOWS = {
    Direction.FORWARD: Forward,
    Direction.BACKWARD_DATA: BackwardData,
    Direction.BACKWARD_WEIGHTS: BackwardWeights,
}
NAMES = {Direction.FORWARD: ("x", "w", "y"), Direction.BACKWARD_DATA: ("dx", "w", "dy")}
NAMES[Direction.BACKWARD_WEIGHTS] = ("x", "dw", "dy")
_FEWEST_ROUNDED = 24  # fewer channels than that are not rounded up to a line
_TYPICAL_BATCH, _PACKED_PIXELS, _PACKED_CHANNELS = 64, 64, 32
_LONGEST_BOX = 256


@lru_cache(4096)
def choose_box(pixels: int, lengths: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int, ...]:
    """The box of so many pixels that covers `lengths` with the least left over; of equals, the flattest."""
    factors = [n for n in range(1, pixels + 1) if pixels % n == 0]
    choices = [
        [n for n in factors if n == 1 or (n < 2 * length and n * step <= _LONGEST_BOX)]
        for length, step in zip(lengths[1:], steps, strict=True)
    ]
    boxes = [(pixels // math.prod(box), *box) for box in itertools.product(*choices) if pixels % math.prod(box) == 0]
    return min(boxes, key=lambda box: (math.prod(map(tile_count, lengths, box)), [-side for side in box[::-1]]))


@dataclass(frozen=True, kw_only=True)
class _BoxedWorkload(Workload):
    pixel_axis: str  # "m" or "k"
    lengths: tuple[int, ...]
    steps: tuple[int, ...]

    def box(self, pixels: int) -> tuple[int, ...]:
        return choose_box(pixels, self.lengths, self.steps)

    def counts(self, columns: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        (m, n, k), sides = super().counts(columns), np.asarray(columns[f"tile_{self.pixel_axis}"])
        distinct, places = np.unique(sides, return_inverse=True)
        boxes = np.array(
            [math.prod(map(tile_count, self.lengths, self.box(int(side)))) for side in distinct], sides.dtype
        )
        return (boxes[places], n, k) if self.pixel_axis == "m" else (m, n, boxes[places])

    def outputs(self, columns: Mapping[str, Any]) -> Any:
        return self.batch * self.n * (self.counts(columns)[0] * columns["tile_m"] if self.pixel_axis == "m" else self.m)


def _check_runnable(problem: Conv) -> None:
    if problem.dtype not in FLOAT_DTYPES:
        raise ArgumentError(
            f"kgraph has no convolution for {problem.dtype.numpy.name}; it has {', '.join(FLOAT_DTYPES)}"
        )
    for name, size in (
        ("M", problem.gemm.m),
        ("N", problem.gemm.n),
        ("K", problem.gemm.k),
        ("padding", max(problem.padding)),
    ):
        if not is_symbolic(size) and size > MAX_AXIS // 2:
            raise LimitError(f"the convolution's {name} is {size:,}; it may be {MAX_AXIS // 2:,} at most")


def _windows(problem: Conv) -> Windows:
    """With no box yet."""
    p, names = problem.plain(), NAMES[problem.direction]
    c, k, line = p.c // p.groups, p.k // p.groups, LINE_BYTES // p.dtype.bytes
    tapped = k if p.direction is Direction.BACKWARD_DATA else c
    granule = line if tapped % line == 0 or (p.groups == 1 and tapped >= _FEWEST_ROUNDED) else 1
    axes = tuple(map(Axis, p.filter, p.stride, p.padding, p.dilation))
    roles = (names[2], names[1], names[0]) if problem.transposed else names
    windows = _WINDOWS[p.direction](p.dtype, roles, axes, (), granule, bias=p.bias and problem.direction == "forward")
    return replace(windows, c=c, k=k, groups=GROUPS if p.groups > 1 else 1) if p.groups > 1 or granule == 1 else windows


def dense_storage(problem: Conv) -> dict[str, Storage]:
    sized = replace(problem, n=_TYPICAL_BATCH) if is_symbolic(problem.n) else problem
    tensors = zip(NAMES[problem.direction], "xwy", strict=True)
    storage = {name: Storage.of(sized.shapes[key], sized.strides[key], problem.dtype) for name, key in tensors}
    return storage | {"bias": Storage.of((problem.k,), (1,), problem.dtype)}


def workload(problem: Conv, target: Target, storage: Mapping[str, Storage] | None = None) -> _BoxedWorkload:
    _check_runnable(problem)
    storage, windows, engine = storage or dense_storage(problem), _windows(problem), target.copy_engine
    p = (replace(problem, n=_TYPICAL_BATCH) if is_symbolic(problem.n) else problem).plain()
    c, k, item = p.c // p.groups, p.k // p.groups, p.dtype.bytes
    shapes = dict(zip(windows.names, p.shapes.values(), strict=True))
    elements = {name: math.prod(shape) for name, shape in shapes.items()}
    aligned = p.groups == 1 or not (c * item % 16 or k * item % 16)
    boxable = windows.granule > 1 and aligned and (engine is None or max(p.stride) <= engine.max_step)

    def operand(name: str, with_channels: str, without: str) -> Operand:
        last = storage[name].contiguous_axis == 1
        direct = boxable and last and storage[name].alignment >= target.access_widths[0]
        padded = elements[name] // shapes[name][1] * tile_count(shapes[name][1] * item, LINE_BYTES) * LINE_BYTES
        return Operand(
            elements[name] * item,
            direct,
            with_channels if last else without,
            padded,
            straddling(shapes[name][1] * item),
        )

    def tapped(channels: int) -> int:
        return math.prod(p.filter) * tile_count(channels, windows.granule) * windows.granule

    lengths, phases, pixel_axis = (p.n, *p.out_size), 1, "m"
    if p.direction is Direction.FORWARD:
        sizes, alongs = (math.prod(lengths), k, tapped(c)), ("km", "kk", "nm")
    elif p.direction is Direction.BACKWARD_DATA:
        lengths, phases = (p.n, *map(tile_count, p.size, p.stride)), math.prod(p.stride)
        sizes, alongs = (math.prod(lengths), c, tile_count(tapped(k), phases)), ("km", "nn", "nm")
    else:
        sizes, alongs, pixel_axis = (k, tapped(c), math.prod(lengths)), ("mk", "nk", "nn"), "k"
    a, b, out = (operand(name, along[0], along[1]) for name, along in zip(windows.roles, alongs, strict=True))
    return _BoxedWorkload(
        windows.name,
        p.groups * phases,
        *sizes,
        p.dtype,
        p.dtype,
        a,
        b,
        out,
        can_pack=boxable,
        packs_apart=True,
        can_stream=phases == 1,
        is_symbolic=is_symbolic(problem.n),
        deterministic=problem.deterministic,
        pixel_axis=pixel_axis,
        lengths=lengths,
        steps=p.stride,
    )


def _kernel_sizes(problem: Conv) -> dict[str, Size]:
    p = problem.plain()
    lengths = zip((*spatial("in", p.rank), *spatial("out", p.rank)), (*p.size, *p.out_size), strict=True)
    return {"N": p.n, "C": p.c, "K": p.k, "groups": p.groups} | {symbol.name: size for symbol, size in lengths}


def plan_conv(problem: Conv, target: Target, wishes: Wishes, storage: Mapping[str, Storage] | None = None) -> Plan:
    """`storage` is that of the arrays at hand, where the problem's layout does not say it all."""
    _check_runnable(problem)
    dense = dense_storage(problem)
    storage = dense | dict(storage or {})
    work, plain = workload(problem, target, storage), _windows(problem)
    choice = choose(problem, work, target, wishes, can_look_up=all(storage[x] == dense[x] for x in plain.names))
    packed = [plain.roles["ab".index(side)] for side in choice.config.packed]
    box = work.box(choice.config.tile["mnk".index(work.pixel_axis)])
    shapes = dict(zip(plain.names, replace(problem, n=work.lengths[0]).plain().shapes.values(), strict=True))

    def pack(name: str) -> ChannelsLast:
        lengths = (shapes[name][0], *shapes[name][2:])
        return ChannelsLast(plain, name, choose_box(_PACKED_PIXELS, lengths, (1,) * problem.rank), _PACKED_CHANNELS)

    view = problem.gemm
    choice.reasons.insert(
        0, f"as a GEMM: M {view.m}, N {view.n}, K {view.k}; a box of {' x '.join(map(str, box))} pixels"
    )
    return plan_product(
        replace(plain, box=box, packed=frozenset(packed)),
        work,
        choice,
        wishes,
        target,
        tuple(x.parameter(name) for name, x in (plain.factors() | plain.results(lang.Out)).items()),
        storage,
        _kernel_sizes(problem),
        list(map(pack, packed)),
        problem=problem,
    )
