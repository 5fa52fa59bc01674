"""Simulating, checking, analysing, emitting, compiling and planning."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from kgraph.analysis.binding import Sizes, match_arguments, name_arguments, required_arguments, sizes_or_none
from kgraph.analysis.report import Analysis, analyze_kernel, analyze_program
from kgraph.analysis.timing.estimates import Estimate
from kgraph.errors import ArgumentError, require
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.ops import Kernel
from kgraph.graph.parameters import Storage
from kgraph.lang.choices import choices_of
from kgraph.passes import Pipeline, default_pipeline
from kgraph.planning import fmha
from kgraph.planning.conv import Conv
from kgraph.planning.fmha.examples import small_call
from kgraph.planning.fmha.plan import AttentionPlan
from kgraph.planning.gemm import Gemm
from kgraph.planning.gemm.choice import Preferences
from kgraph.planning.pipelines import pipeline_for, target_name
from kgraph.planning.problems import lowered_plan, plan_attention
from kgraph.planning.search.attention import attention_subject, named_attention
from kgraph.planning.search.choosing import by_id, plan_kernel, tuned_or
from kgraph.planning.search.settings import NUMBERS, Settings
from kgraph.planning.shrinking import shrunk
from kgraph.plans.comparing import Comparison, compare_plans
from kgraph.plans.estimating import estimate_plan
from kgraph.plans.examples import launch_arguments, plan_arguments
from kgraph.plans.plan import Plan
from kgraph.plans.stage import Stage
from kgraph.runtime.arrays import CPU, describe, library_of, refuse_read_only
from kgraph.runtime.driver import chosen_target
from kgraph.runtime.launch import side_by_side
from kgraph.runtime.overlaps import refuse_repeats
from kgraph.runtime.pytorch import behind_autograd
from kgraph.settings import flag, forced_choices, integer, integers, plain, text
from kgraph.sim.examples import example_arguments, example_sizes
from kgraph.sim.findings import CheckError, Finding, Findings
from kgraph.sim.run import MAX_SECONDS, run
from kgraph.targets import get_target
from kgraph.transforms.symbols import check_tile_sizes, set_tile_sizes, tile_symbols


def simulate(
    graph: KernelGraph | Plan,
    /,
    *args: Any,
    sizes: Sizes | None = None,
    max_seconds: float = MAX_SECONDS,
    **keywords: Any,
) -> Any:
    """Run a graph, at any level, or a plan, on CPU arrays. Raises `CheckError` on a finding, and then writes nothing.

    Arguments go in declared order, or by name. Outputs that are left out are allocated. Gives the output,
    or a tuple of them. Symbols take their values from the arguments' shapes, or from `sizes`.
    The kernels of a `lang.plan` run as they were written, until `kg.plan` has lowered them.
    """
    kernel, defaults = _signature(graph)
    given = match_arguments(kernel, args, keywords, defaults)
    written = [p.name for p in kernel.parameters if p.is_written]

    def simulate_in_place(arrays: dict[str, Any]) -> None:
        on_host = _on_host(kernel, arrays)
        for name in arrays.keys() & written:
            refuse_repeats(name, describe(arrays[name])[0])
            refuse_read_only(name, on_host[name])
        results, findings = _run(graph, on_host, sizes or {}, max_seconds)
        if findings:
            raise CheckError(findings)
        for name in results.keys() & arrays.keys():
            on_host[name][...] = results.pop(name)
        arrays |= results

    if given.keys() & written:
        behind_autograd(simulate_in_place, given, written)
    else:  # the results are NumPy's, of which nobody expects a gradient
        simulate_in_place(given)
    return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)


def check(
    graph: KernelGraph | Stage | Plan,
    /,
    *args: Any,
    sizes: Sizes | None = None,
    max_seconds: float = MAX_SECONDS,
    **keywords: Any,
) -> list[Finding]:
    """The races, deadlocks and bad accesses of one simulated run. The arrays stay as they are.

    Arguments that are left out are random, at small and ragged sizes. A plan stops at the first launch that has any
    finding. Given nothing, the plan of a problem has each of its kernels checked alone, at such sizes; or all in
    turn, if they follow a mask's table.
    """
    sizes = sizes or {}
    if isinstance(graph, Plan) and graph.problem is not None and not (args or keywords or sizes):
        if not (isinstance(graph, AttentionPlan) and (graph.problem.lists_blocks or graph.problem.has_block_mask)):
            runs = (launch_arguments(graph, launch, max_seconds) for launch in graph._binding.launches)
            return next(filter(None, (run(*each, max_seconds)[1] for each in runs)), Findings())
        graph, keywords = small_call(graph)
    subject = graph.graph if isinstance(graph, Stage) else graph
    kernel, defaults = _signature(subject)
    required = required_arguments(kernel, defaults)
    given = _on_host(kernel, {**defaults, **name_arguments(kernel, args, keywords, required)})
    if given.keys() >= set(required):
        return _run(subject, given, sizes, max_seconds)[1]
    if isinstance(subject, Plan):
        subject = _as_written(subject, max_seconds)
        given, sizes = plan_arguments(subject, given, sizes)
    else:
        subject, sizes = _with_tile_sizes(subject, sizes)
        check_tile_sizes(subject)
        subject.validate()
        usual = example_sizes([graph._reference if isinstance(graph, Stage) else subject, subject])
        given, sizes = example_arguments(subject, given, sizes, usual, max_seconds=max_seconds)
    return _run(subject, given, sizes, max_seconds)[1]


def _signature(graph: KernelGraph | Plan) -> tuple[Kernel, Mapping[str, Any]]:
    """With the arguments that have defaults."""
    return (graph.graph.kernel, graph._defaults) if isinstance(graph, Plan) else (_checked(graph).kernel, {})


def _as_written(whole: Plan, max_seconds: float) -> Plan:
    """A copy for the simulator, in which the kernels that nobody has lowered stay as they are."""
    twin = whole._with_stages(lambda stage: stage._as_written() if stage._awaits_target else stage)
    twin._max_seconds = max_seconds
    return twin


def _run(
    graph: KernelGraph | Plan, arguments: Mapping[str, Any], sizes: Sizes, max_seconds: float
) -> tuple[dict[str, np.ndarray], list[Finding]]:
    """Each written tensor, and the findings. The arguments stay as they are."""
    if isinstance(graph, KernelGraph):
        graph, sizes = _with_tile_sizes(graph, sizes)
        check_tile_sizes(graph)
        return run(graph, arguments, sizes, max_seconds)
    written = [p.name for p in graph.graph.kernel.parameters if p.is_written]
    copies = {name: np.array(arguments[name]) for name in written if name in arguments}
    try:
        results = _as_written(graph, max_seconds)(**{**arguments, **copies}, sizes=sizes)
    except CheckError as error:
        return {}, error.findings
    return dict(zip(written, results if isinstance(results, tuple) else [results], strict=True)), Findings()


def _on_host(kernel: Kernel, given: Mapping[str, Any]) -> dict[str, Any]:
    def on_host(name: str, array: Any) -> np.ndarray:
        if describe(array)[0].device != CPU:
            raise ArgumentError(
                f"the simulator takes CPU arrays, but {name} is on a GPU; kg.compile runs a graph there"
            )
        return library_of(array).on_host(array)

    return {name: on_host(name, x) if kernel.parameter(name).is_tensor else x for name, x in given.items()}


def _checked(graph: Any) -> KernelGraph:
    if not isinstance(graph, KernelGraph):
        raise ArgumentError(f"expected a KernelGraph, such as plan.stages[0].graph, not {type(graph).__name__}")
    return graph


def _stage(
    graph: KernelGraph, target: str | None, *choices: Any, storage: Mapping[str, Storage] | None = None
) -> Stage:
    stage = Stage(_checked(graph), pipeline_for(target, *choices), storage)
    kernel = stage.graph.kernel
    if target is None or kernel.target == target:
        return stage
    if kernel.target or kernel.wave_size != get_target(target).wave_size:
        own = kernel.target or f"wavefronts of {kernel.wave_size} threads"
        raise ArgumentError(f"{kernel.name} is already lowered for {own}; for {target}, start from its tile program")
    stage.graph.update_kernel(target=target)  # a thread-level graph that was built by hand
    return stage


def _lowered(whole: Plan, target: str | None, num_stages: int | None, pipeline: Pipeline | None, *choices: Any) -> Plan:
    """A copy whose stages are all lowered, each by its own pipeline unless another is given."""
    if whole.problem is not None:
        raise ArgumentError("this plan's kernels were chosen for its target; pass its `problem` to kg.plan instead")
    named = (launch.stage.pipeline._target for launch in whole._launches())
    target = target_name(target, pipeline) or next(filter(None, named), None)

    def lowered(old: Stage) -> Stage:
        new = _stage(old._reference, target, num_stages, pipeline or old.pipeline, *choices, storage=old._storage)
        new.name, new.family, new.kernel = old.name, old.family, old.kernel
        return new

    return whole._with_stages(lowered)


def _for_target(whole: Plan, target: str | None) -> Plan:
    """The plan itself, if each of its stages has a target and no other is asked for."""
    own = {launch.stage.pipeline._target for launch in whole._launches()}
    return whole if None not in own and (target is None or own == {target}) else _lowered(whole, target, None, None)


def emit(graph: KernelGraph | Plan, target: str | None = None) -> str:
    """A graph's source text, in CUDA or HIP. A tile-level graph is first lowered by the default pipeline.

    A plan gives the file that its `export` writes, with its kernels and their launcher.
    """
    if isinstance(graph, Plan):
        from kgraph.export import export_source

        return export_source(_for_target(graph, target), None, False, {}, {})
    return _stage(graph, target).source()


def compile(graph: KernelGraph | Plan, target: str | None = None) -> Plan:
    """A callable plan whose kernels are compiled, with its `binary` and `registers`. Compiling needs no GPU."""
    compiled = _for_target(graph, target) if isinstance(graph, Plan) else Plan._of(_stage(graph, target))
    side_by_side(lambda built: built.binary, (launch.stage._built() for launch in compiled._launches()))
    return compiled


def analyze(graph: KernelGraph, sizes: Sizes | None = None, target: str | None = None) -> Analysis:
    """What a kernel costs. A tile-level graph is first lowered by the default pipeline.

    Its formulas need no `sizes`. The totals, the roofline and the counts of accesses need every symbol's value.
    """
    graph, sizes = _with_tile_sizes(_checked(graph), sizes or {})
    if unbound := tile_symbols(graph):
        (program := graph.copy()).update_kernel(target=chosen_target(target).name)
        program.validate()
        return analyze_program(program, unbound)
    return analyze_kernel(_stage(graph, target).graph, sizes)


def _with_tile_sizes(graph: KernelGraph, sizes: Sizes) -> tuple[KernelGraph, Sizes]:
    """The graph with those of `sizes` that its tiles have, and the others."""
    if not (own := {name: value for name, value in sizes.items() if str(name) in tile_symbols(graph)}):
        return graph, sizes
    set_tile_sizes(graph := graph.copy(), own)
    return graph, {name: value for name, value in sizes.items() if name not in own}


def estimate(
    kernel: KernelGraph | Stage | Plan, /, sizes: Sizes | None = None, target: str | None = None, **examples: Any
) -> Estimate:
    """How long a kernel or a plan would take on a GPU, and why. A tile-level graph is lowered first.

    It needs the `sizes` that a plan does not fix. `examples` are values for scalars, and arrays for any tensors from
    which a loop takes its bounds.
    """
    whole, sizes = as_plan(kernel, sizes, target)
    return estimate_plan(whole, sizes, examples)


def compare(
    before: KernelGraph | Stage | Plan,
    after: KernelGraph | Stage | Plan,
    /,
    sizes: Sizes | None = None,
    target: str | None = None,
    **examples: Any,
) -> Comparison:
    """Whether an edit keeps the results and adds no finding, how much quicker it is, and why.

    The results are simulated at small sizes, and the times are estimated at `sizes`. Arguments are as for `estimate`.
    """
    (first, sizes), (second, _) = (as_plan(kernel, sizes, target) for kernel in (before, after))
    return compare_plans(first, second, sizes, examples, shrunk)


def as_plan(kernel: KernelGraph | Stage | Plan, sizes: Sizes | None, target: str | None) -> tuple[Plan, Sizes]:
    """A plan whose stages all have a target; and the sizes, but for those of its tiles."""
    sizes, target = sizes_or_none(sizes) or {}, text("target", target)
    if isinstance(kernel, Stage):
        kernel = Plan._of(kernel)
    if isinstance(kernel, Plan):
        return _for_target(kernel, target), sizes
    if not isinstance(kernel, KernelGraph):
        raise ArgumentError(f"expected a KernelGraph, a stage or a plan, not {type(kernel).__name__}")
    graph, sizes = _with_tile_sizes(kernel, sizes)
    return Plan._of(_stage(graph, target or graph.kernel.target)), sizes


def plan(
    problem: Gemm | Conv | fmha.Problem | KernelGraph | Plan,
    target: str | None = None,
    *,
    tile: Any = None,
    num_stages: int | None = None,
    split_k: int | Literal["stream"] | None = None,
    instruction: Sequence[int] | None = None,
    id: str | None = None,
    pipeline: Pipeline | None = None,
    library: Any = None,
    ranker: Any = None,
    fast_accum: bool = False,
    threads: int | None = None,
    tf32: bool = False,
    cluster: int | None = None,
    sizes: Sizes | None = None,
    **constants: Any,
) -> Plan:
    """Choose and lower the kernels for a problem, or lower a graph or a `lang.plan` of your own.

    `tile`, `num_stages`, `split_k`, `instruction` (m, n, k) and `pipeline` force choices, and `id` forces them all.
    Otherwise a selection `library` is consulted first, and then a `ranker`; the default is the analytical model.
    `fast_accum` leaves the sums of 8-bit products to the matrix units, which are quicker and keep fewer bits.
    For a graph, `split_k` shares its summing loop among so many workgroups; or by Stream-K, if it is "stream".
    `threads` is the number that compute, in each workgroup. With `tf32`, a graph's products of f32 may run as TF32.
    A `cluster` of workgroups shares loads, or a long row. With the same `split_k` it shares a sum, in one launch.
    Given a graph's `sizes`, it searches what was not forced by `kg.estimate`. `constants` settle its `lang.Choice`s.
    """
    is_graph, is_own_pipeline = isinstance(problem, KernelGraph), pipeline is not None
    if isinstance(problem, KernelGraph) and "tile" in choices_of(problem) and tile is not None:
        constants, tile = constants | {"tile": tile}, None
    if not is_graph and (extra := [*constants, *["sizes"] * (sizes is not None)]):
        raise ArgumentError(f"{extra[0]} is not an option of kg.plan for a {type(problem).__name__}")
    streams = is_graph and isinstance(split_k, str) and split_k == "stream"
    tile, num_stages, splits, id = forced_choices(tile, num_stages, None if streams else split_k, id)
    target, instruction = text("target", target), integers("instruction", instruction)
    library, ranker, fast_accum = plain("library", library), plain("ranker", ranker), flag("fast_accum", fast_accum)
    threads, cluster = (None if x is None else integer(n, x) for n, x in (("threads", threads), ("cluster", cluster)))
    if not isinstance(pipeline, Pipeline | None):
        raise ArgumentError(f"pipeline must be a passes.Pipeline, not {type(pipeline).__name__}")
    if flag("tf32", tf32):
        if not isinstance(problem, KernelGraph | Plan):
            raise ArgumentError("tf32 is for a graph or a lang.plan of your own")
        pipeline = (pipeline or default_pipeline()).with_options("select_matrix_instructions", tf32=True)
    if not isinstance(problem, Gemm | Conv | fmha.Problem | KernelGraph | Plan):
        raise ArgumentError(f"kg.plan takes a Gemm, Conv, Attention, KernelGraph or Plan, not {type(problem).__name__}")
    if ranker is not None and not isinstance(problem, Gemm | Conv):
        raise ArgumentError("a ranker is for a Gemm or a Conv")
    if tile is not None and isinstance(problem, KernelGraph | Plan):
        raise ArgumentError("a graph's tiles are set when it is built; passes.retile changes them")
    if splits is not None and isinstance(problem, fmha.Problem | Plan):
        raise ArgumentError("split_k is for a Gemm, a Conv or one kernel; attention splits by its num_splits")
    forced = Settings(threads=threads, cluster=cluster, split_k="stream" if streams else splits)
    if isinstance(problem, KernelGraph):
        forced = replace(forced, constants=tuple(sorted(constants.items())), num_stages=num_stages)
        base = pipeline_for(target, None, pipeline, instruction, fast_accum)
        return _planned_graph(problem, target, base, forced, sizes, id, library, is_own_pipeline)
    if threads is not None or cluster is not None:
        pipeline, splits = forced.pipeline(pipeline or default_pipeline()), 1 if forced.splits_in_cluster else splits
    if isinstance(problem, Gemm | Conv):
        preferences = Preferences(tile, num_stages, splits, id, pipeline, library, ranker, instruction, fast_accum)
        return lowered_plan(problem, target_name(target, pipeline), preferences)
    if isinstance(problem, fmha.Problem):
        dispatched = partial(plan_attention, problem, target, tile, num_stages, pipeline, instruction)
        is_open = all(choice is None for choice in (tile, num_stages, pipeline, instruction))
        if id is not None and not is_open:
            raise ArgumentError("an id names a whole kernel, so it goes without any other choice")
        if id is not None:
            return by_id(attention_subject(problem, target), id, "its id was given")
        if not is_open:
            return dispatched()
        return tuned_or(
            dispatched, lambda: (attention_subject(problem, target), named_attention(problem)), library, target
        )
    if id is not None or library is not None:
        raise ArgumentError("id and library are for a problem or for one kernel, and not for a lang.plan")
    return _lowered(problem, target, num_stages, pipeline, instruction, fast_accum)


def _planned_graph(
    graph: KernelGraph,
    target: str | None,
    base: Pipeline,
    forced: Settings,
    sizes: Sizes | None,
    id: str | None,
    library: Any,
    is_own_pipeline: bool,
) -> Plan:
    if taken := sorted(choices_of(graph).keys() & {*inspect.signature(plan).parameters, *NUMBERS} - {"tile"}):
        raise ArgumentError(f"a lang.Choice cannot be called {taken[0]}, since kg.plan has a setting of that name")
    sizes = sizes_or_none(sizes)
    if graph.kernel.level == "thread" and sizes is None and id is None and not forced.constants:
        return Plan._of(_stage(graph, target, None, forced.pipeline(base)))
    if graph.kernel.target:
        _stage(graph, target)  # refuses another target
    return plan_kernel(graph, base, forced, sizes, id, library, is_own_pipeline)


def torch_op(graph: KernelGraph | Plan, backward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A kernel of your own, or its plan, as a PyTorch operator: a function of its inputs that gives its outputs.

    `backward(grad, *inputs)` gives a gradient, or None, for each input that is a tensor. If it has a parameter
    called `output`, that gets the result. With several outputs, `grad` and `output` are tuples.
    """
    require("torch", "kg.torch_op", "torch")
    from kgraph.api.pytorch.custom import function_for

    if backward is not None and not callable(backward):
        raise ArgumentError(f"backward must be a function of (grad, *inputs), not {type(backward).__name__}")
    if isinstance(graph, Plan) and graph.problem is not None:
        raise ArgumentError("kg.torch_op is for your own kernels; kg.matmul, kg.conv2d and kg.attention are operators")
    return function_for(graph if isinstance(graph, Plan) else plan(_checked(graph)), backward)
