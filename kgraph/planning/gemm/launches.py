"""From a chosen kernel to a plan: the launches of a product, with the buffers between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kgraph.dtypes import DType
from kgraph.graph import ops
from kgraph.graph.parameters import Access, Parameter, Storage
from kgraph.graph.sizes import Size, is_symbolic
from kgraph.kernels.products import Finish, Operands, Product, Reduction, TileProgram
from kgraph.passes import Pipeline, default_pipeline
from kgraph.planning.gemm.choice import Choice, Wishes
from kgraph.planning.gemm.config import Config
from kgraph.planning.gemm.shapes import Sizer
from kgraph.planning.gemm.workload import Workload
from kgraph.planning.plan import Plan, elements_of
from kgraph.planning.stage import Stage
from kgraph.planning.workspace import Workspace, lay_out
from kgraph.targets.records import Target

_FINISHED_TOGETHER = 512  # elements: four for each thread


def plan_product(
    operands: Operands,
    work: Workload,
    choice: Choice,
    wishes: Wishes,
    target: Target,
    signature: tuple[Parameter, ...],
    storage: Mapping[str, Storage],
    sizes: Mapping[str, Size],
    preparation: Sequence[TileProgram] = (),
    **settings: Any,
) -> Plan:
    """`preparation` fills buffers for the product. The stages are built and lowered when they are first needed."""
    config, reduction = choice.config, choice.config.reduction
    programs = [*preparation, product := Product(operands, config.tile, config.swapped, reduction)]
    sizes = dict(sizes)
    if reduction is Reduction.STREAM:
        programs.append(Finish(operands, config.tile, config.swapped, reduction))
        steps = work.batch * math.prod(work.counts({f"tile_{a}": n for a, n in zip("mnk", config.tile, strict=True)}))
        sizes["workers"] = max(1, min(target.multiprocessors * config.resident, int(steps)))
    elif reduction is not Reduction.NONE:
        width = min(128, 1 << max(2, (work.n - 1).bit_length()))
        programs.append(Finish(operands, (_FINISHED_TOGETHER // width, width, 1), reduction=Reduction.SLICES))
        sizes |= {"splits": config.split_k, "slices": 1 if config.atomic else config.split_k}
    declared = {p.name: p for program in programs for p in program.parameters}
    buffers = [replace(p, access=Access.OUT) for name, p in declared.items() if name not in {q.name for q in signature}]
    fixed = {name: size for name, size in sizes.items() if not is_symbolic(size)}
    storage = {**storage, **{buffer.name: buffer.usual_storage(fixed) for buffer in buffers}}
    pipelines: dict[TileProgram, Pipeline] = {
        product: _own(wishes, target) if wishes.pipeline else _pipeline(config, work, target)
    }
    launches = [
        ops.Launch(_stage(each, pipelines.get(each) or default_pipeline(target.name), storage)) for each in programs
    ]
    identifier = None if wishes.pipeline else config.id(work.family)
    plan = Plan(
        ops.Kernel(work.family, tuple(replace(p, storage=storage[p.name]) if p.is_tensor else p for p in signature)),
        [*["partials"] * config.atomic, *launches],
        buffers=buffers,
        reasons=[
            identifier or f"{work.family}, with the pipeline that was given",
            *(f"  {line}" for line in choice.reasons),
        ],
        sizes=sizes,
        id=identifier,
        **settings,
    )
    lengths = {b.name: elements_of(b, sizes) * b.dtype.bytes for b in buffers}
    plan.workspace = Workspace(total_bytes=lay_out(lengths)[1])
    return plan


def _pipeline(config: Config, work: Workload, target: Target) -> Pipeline:
    is_split, (rows, columns) = config.split_k > 1, config.tile[1::-1] if config.swapped else config.tile[:2]
    sizer = Sizer(target, work.dtype, (DType.F32 if is_split else work.out_dtype).bytes, config.instruction)
    chosen = default_pipeline(target.name).without("take_turns").with_options("pipeline_copies", stages=config.stages)
    if config.instruction:
        chosen = chosen.with_options("select_matrix_instructions", shape=config.instruction)
    if config.instruction or config.resident > 1:
        threads = sizer.threads(rows, columns, config.resident)
        chosen = chosen.with_options("distribute_workgroups", threads=threads, resident=config.resident)
    if config.streamed:
        chosen = chosen.without("persist")
    along_rows = config.swapped == (work.out.along == "m" and not is_split)
    staged = along_rows and sizer.staging_bytes(rows, columns, config.tile[2], config.resident, config.stages)
    return chosen if staged else chosen.without("stage_stores", "coalesce_stores")


def _own(wishes: Wishes, target: Target) -> Pipeline:
    assert wishes.pipeline
    pipeline = (
        wishes.pipeline.with_options("specialize", target=target.name)
        if "specialize" in wishes.pipeline
        else wishes.pipeline
    )
    if wishes.instruction:
        pipeline = pipeline.with_options("select_matrix_instructions", shape=wishes.instruction)
    return pipeline.with_options("pipeline_copies", stages=wishes.num_stages) if wishes.num_stages else pipeline


def _stage(program: TileProgram, pipeline: Pipeline, storage: Mapping[str, Storage]) -> Stage:
    parameters = program.parameters
    stage = Stage(program, pipeline, {p.name: storage[p.name] for p in parameters if p.is_tensor}, parameters)
    stage.name = program.name
    return stage
