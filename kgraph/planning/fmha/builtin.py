"""kgraph's own attention kernels: their tiles, their schedules, and the cost model that ranks them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from kgraph.dtypes import DType
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Storage
from kgraph.graph.sizes import is_symbolic, tile_count
from kgraph.kernels.attention.append import APPEND
from kgraph.kernels.attention.backward import CONVERT_DQ, DQ_DK_DV
from kgraph.kernels.attention.forward import FORWARD
from kgraph.kernels.attention.variant import Program, Tiling, Variant
from kgraph.passes import Pipeline, default_pipeline
from kgraph.planning.fmha.fields import DATA_TYPES, ApiFamily, QScaleType
from kgraph.planning.fmha.kernels import Algorithm, Kernel, KernelKey, Signature, TileShape, fields_read
from kgraph.planning.fmha.problem import Problem
from kgraph.planning.fmha.programs import program_of, variant_of
from kgraph.planning.fmha.registry import Registry
from kgraph.planning.fmha.sizing import MULTIPROCESSORS, kernel_sizes
from kgraph.planning.stage import Stage
from kgraph.targets import DEFAULT_TARGET

_DEPTHS = (64, 128, 256)
_LONG = 4096  # stands for a symbolic size
_BASE = default_pipeline().without("group_tiles", "take_turns")  # the two groups of threads fall into step anyway
_ROLES = _BASE.with_options("specialize_warps", producer_registers=24)

# How each kind of kernel is lowered. A persistent grid hands out tiles in a fixed order, so it needs equal ones.
_SCHEDULES: dict[str, Pipeline] = {
    "persistent": _ROLES.with_options("pipeline_copies", stages=2),
    "roles": _ROLES.without("persist"),
    "backward": _ROLES.without("persist", "fuse_epilogue"),
    "streaming": _BASE.without("persist", "specialize_warps", "stage_stores").with_options("pipeline_copies", stages=2),
    "plain": _BASE.without("persist"),
}


class _Design(NamedTuple):
    tiling: Tiling
    schedule: str
    speed: float = 1.0  # for each element of a tile of scores, relative to the best


def _designs(problem: Problem) -> Iterator[_Design]:
    """Operands that pass through registers, and extra work on the scores, both call for smaller tiles."""
    variant, program = variant_of(problem), program_of(problem.requested_family)
    depth, value_depth = (
        next((d for d in _DEPTHS if d >= size), _DEPTHS[-1]) for size in (problem.hdim_q, problem.hdim_v)
    )
    widest = max(depth, value_depth)
    unaligned = any(size * variant.dtype.bytes % 16 for size in (problem.hdim_q, problem.hdim_v))
    extras = variant.bias or variant.soft_cap or variant.score_mod or variant.dropout
    lean = not (unaligned or extras or variant.variable_k or variant.dtype.bits != 16)
    if program not in (FORWARD, DQ_DK_DV):
        rows = 4096 // (widest if program is APPEND else depth if program is CONVERT_DQ else value_depth)
        yield _Design(Tiling(rows // (4 if program is APPEND else 1), 32, depth, value_depth), "plain")
    elif variant.dtype is DType.F32:
        rows = 2048 // widest if program is DQ_DK_DV else 4096 // widest
        yield _Design(Tiling(max(rows, 16), 32 if widest < 256 else 16, widest, widest), "plain")
    elif program is DQ_DK_DV:
        if lean and not variant.variable_q and widest <= 128:
            yield _Design(Tiling(64, 128, widest, widest), "backward")
        yield _Design(
            Tiling(64 if widest == 64 else 32 if lean or widest == 128 else 16, 64, widest, widest), "backward", 0.5
        )
    else:
        keys = (128 if widest <= 128 else 64) // (1 if lean else 2)
        even = variant.left is None and variant.right is None and not variant.variable_q and widest <= 128
        if lean and even and widest == 128 and not is_symbolic(problem.eff_k) and problem.eff_k >= _LONG:
            keys = 160  # the widest that shared memory allows
        yield _Design(Tiling(128, keys, depth, value_depth), "persistent" if even and lean else "roles")
        # With shallow heads the softmax is the bottleneck, and several small workgroups overlap it best.
        keys, speed = (128, 1.05) if lean and widest == 64 else (min(keys, 64), 0.55)
        for shared in (False, True) if problem.nhead_q > problem.nhead_k else (False,):
            yield _Design(Tiling(64, keys, depth, value_depth, shared), "streaming", speed)


def _cost(problem: Problem, design: _Design) -> float:
    """Rounds of workgroups, times the work of one."""
    if problem.api_family is ApiFamily.BWD:
        return 1 / design.speed
    batch, length = (_LONG if is_symbolic(size) else int(size) for size in (problem.batch, problem.eff_q))
    group = max(1, problem.nhead_q // problem.nhead_k) if design.tiling.shares_heads else 1
    sequences = batch * problem.nhead_q // group * max(1, problem.num_splits)
    tiles = sequences * tile_count(length * group, design.tiling.queries)
    return (max(1, tile_count(tiles, MULTIPROCESSORS)) + tiles * 1e-6) * design.tiling.queries / design.speed


def _signature(problem: Problem, tiling: Tiling) -> Signature:
    """The problem's own features, as far as the kernels have them. What is left out is refused by name."""
    family = problem.requested_family
    features = {name: getattr(problem, name) for name in fields_read(family)}
    is_backward = problem.api_family is ApiFamily.BWD
    if problem.data_type not in DATA_TYPES or (is_backward and "8" in problem.data_type):
        features["data_type"] = "bf16"
    if features.get("qscale_type") in (QScaleType.BLOCKSCALE, QScaleType.KV_BLOCKSCALE):
        features["qscale_type"] = QScaleType.PERTENSOR
    features.pop("do_fp8_static_quant", None)
    return Signature(family=family, hdim_q=tiling.depth, hdim_v=tiling.value_depth, **features)


def _kernel(problem: Problem, design: _Design, pipeline: Pipeline) -> Kernel:
    tiling, schedule, _ = design
    shape = TileShape(tiling.queries, tiling.keys, tiling.depth, tiling.value_depth, tiling.keys, tiling.depth)
    shared = "shared_heads" * tiling.shares_heads
    key = KernelKey(
        _signature(problem, tiling),
        Algorithm(tile_shape=shape, pipeline=schedule, constraint_tag=shared),
        DEFAULT_TARGET,
    )
    sizes = f"{tiling.queries}x{tiling.keys}_d{tiling.depth}x{tiling.value_depth}"
    name = "_".join(filter(None, (problem.requested_family, key.signature.data_type, sizes, schedule, shared)))
    return Kernel(key, name, build=partial(_stage, tiling=tiling, pipeline=pipeline))


def _stage(problem: Problem, tiling: Tiling, pipeline: Pipeline) -> Stage:
    program, variant = program_of(problem.requested_family), variant_of(problem)
    parameters = program.parameters(variant)
    sizes = {name: size for name, size in kernel_sizes(problem).items() if not is_symbolic(size)}
    storage = {p.name: p.usual_storage(sizes) for p in parameters if p.is_tensor}
    if "v" in storage and not problem.is_v_rowmajor and not variant.paging:
        length = sizes.get("Sk", _LONG)
        storage["v"] = Storage.of((2, 2, length, problem.hdim_v), (length, length, 1, length), variant.dtype)
    return Stage(_Recipe(program, variant, tiling), pipeline, storage, parameters)


@dataclass(frozen=True)
class _Recipe:
    """Equal recipes build equal graphs, so plans for different sizes share their binaries."""

    program: Program
    variant: Variant
    tiling: Tiling

    def __call__(self) -> KernelGraph:
        return self.program.build(self.variant, self.tiling)


class BuiltinRegistry(Registry):
    """There is a kernel for every mix of features, so they are made on demand, for the problem at hand.

    `tile` forces the main stage's (queries, keys), and `adapt` changes its pipeline.
    """

    def __init__(self, tile: Sequence[int] | None = None, adapt: Callable[[Pipeline], Pipeline] | None = None) -> None:
        super().__init__("builtin")
        self._tile, self._adapt = tile, adapt

    def candidates(self, problem: Problem) -> list[Kernel]:
        return [*self.get_all(), *self.by_cost(problem)]

    def by_cost(self, problem: Problem) -> list[Kernel]:
        designs, is_main = list(_designs(problem)), program_of(problem.requested_family) in (FORWARD, DQ_DK_DV)
        if self._tile and is_main:
            queries, keys = self._tile
            alike = [design for design in designs if design.tiling.queries == queries] or designs[:1]
            designs = [d._replace(tiling=replace(d.tiling, queries=queries, keys=keys)) for d in alike]
        adapt = self._adapt if self._adapt and is_main else lambda pipeline: pipeline
        ranked = sorted(designs, key=partial(_cost, problem))
        return [_kernel(problem, design, adapt(_SCHEDULES[design.schedule])) for design in ranked]

    def heuristic(self, problem: Problem) -> list[str]:
        return [kernel.identifier for kernel in self.by_cost(problem)]
