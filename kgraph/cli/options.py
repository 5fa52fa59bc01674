"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Target = Annotated[str | None, Option(help="The hardware to plan for.")]
SavePlan = Annotated[Path | None, Option(help="Write the plan to this file, for the commands that take one.")]
Run = Annotated[bool, Option(help="With --no-run, only plan.")]

SavedFile = Annotated[Path, Argument(help="A graph or a plan, as kg.save wrote it.")]
PipelineFile = Annotated[Path | None, Option(help="Lower the tile program with this saved pipeline.")]
StageNumber = Annotated[int | None, Option("--stage", help="Only this stage of a plan, counting from 0.")]
LoweringTarget = Annotated[str | None, Option(help="The hardware to lower a tile-level graph for.")]
SizeOptions = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help="A symbol's value.")]
InputOptions = Annotated[
    list[str] | None, Option("--input", metavar="NAME=X", help="A .npy file for a tensor, or a scalar's value.")
]
