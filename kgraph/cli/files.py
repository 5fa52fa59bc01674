"""`kgraph check`, `kgraph analyze` and `kgraph emit`: the commands that take a saved graph or plan."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

File = Annotated[Path, Argument(help="A graph or a plan, as kg.save wrote it.")]
PipelineFile = Annotated[Path | None, Option(help="Lower the tile program with this saved pipeline.")]
SizeOptions = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help="A symbol's value.")]
InputOptions = Annotated[
    list[str] | None, Option("--input", metavar="NAME=X", help="A .npy file for a tensor, or a scalar's value.")
]
StageNumber = Annotated[int | None, Option("--stage", help="Only this stage of a plan, counting from 0.")]
TargetName = Annotated[str | None, Option(help="The hardware to lower a tile-level graph for.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def check(
    file: File,
    pipeline: PipelineFile = None,
    stage: StageNumber = None,
    size: SizeOptions = None,
    inputs: InputOptions = None,
    orders: Annotated[int, Option(help="How many shuffled orders to run, besides program order.")] = 1,
    target: TargetName = None,
    as_json: AsJson = False,
) -> None:
    """Look for races and bad accesses, on small random inputs. A tile program is checked after each pass."""
    from kgraph.cli.saved import Saved, check_stage, read_inputs, read_sizes

    saved = Saved(file, pipeline, stage, target)
    sizes, given = read_sizes(size or (), saved.symbols()), read_inputs(inputs or (), saved.stages)
    verdicts = [check_stage(saved, each, given, sizes, orders) for each in saved.stages]
    print(json.dumps([vars(verdict) for verdict in verdicts], indent=2) if as_json else "\n".join(map(str, verdicts)))
    if any(verdict.faults for verdict in verdicts):
        raise Exit(1)


def analyze(
    file: File,
    pipeline: PipelineFile = None,
    stage: StageNumber = None,
    size: SizeOptions = None,
    target: TargetName = None,
    as_json: AsJson = False,
) -> None:
    """Print FLOPs, bytes, registers, occupancy, the roofline, and each access's conflicts and coalescing."""
    from kgraph.analysis.report import analyze_kernel, size_names
    from kgraph.cli.saved import Saved, analysis_record, read_sizes

    saved = Saved(file, pipeline, stage, target)
    sizes = saved.sizes | read_sizes(size or (), saved.symbols())
    reports = [
        analyze_kernel(each.graph, {name: sizes[name] for name in size_names(each.graph) & sizes.keys()})
        for each in saved.stages
    ]
    print(json.dumps(list(map(analysis_record, reports)), indent=2) if as_json else "\n\n".join(map(str, reports)))


def emit(
    file: File,
    pipeline: PipelineFile = None,
    stage: StageNumber = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the source here, and not to the screen.")
    ] = None,
    target: TargetName = None,
    main: Annotated[
        bool, Option("--main", help="Add a main that checks and times the kernels, at --size and with --input.")
    ] = False,
    size: SizeOptions = None,
    inputs: InputOptions = None,
) -> None:
    """Write one CUDA or HIP file, with the kernels and a C++ function that launches them."""
    from kgraph.cli.saved import Saved, read_inputs, read_sizes
    from kgraph.export import export_source
    from kgraph.export.binding import Binding
    from kgraph.files import write_atomically

    saved = Saved(file, pipeline, stage, target)
    sizes = read_sizes(size or (), saved.symbols() | Binding(saved.plan).sizes.keys())
    source = export_source(saved.plan, output, main, sizes, read_inputs(inputs or (), saved.stages))
    if output:
        write_atomically(output, source)
    else:
        print(source, end="")
