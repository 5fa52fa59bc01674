"""`kgraph select`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

_PROBLEM = "M N K; or a rocblas-bench or hipblaslt-bench line, in quotes; or logs of such lines (- is standard input)."


def select(
    problem: Annotated[list[str], Argument(help=_PROBLEM)],
    logic: Annotated[list[Path], Option(help="A library-logic file, or a folder of them. May be repeated.")],
    gpu: Annotated[str, Option(help="A product such as mi300x, or a processor such as gfx942 with --cu-count.")],
    cu_count: Annotated[int | None, Option(min=1, help="How many compute units the GPU has.")] = None,
    apu: Annotated[bool, Option("--apu", help="The GPU is an APU.")] = False,
    trans: Annotated[str | None, Option(help="With sizes: NN (the default), NT, TN or TT.")] = None,
    dtype: Annotated[str | None, Option(help="With sizes: the type of A and B. The default is f16.")] = None,
    out_dtype: Annotated[str | None, Option(help="With sizes: the type of C and D, if it differs.")] = None,
    batch: Annotated[int | None, Option(help="With sizes: how many products.")] = None,
    beta: Annotated[float | None, Option(help="With sizes: the factor of C.")] = None,
    tile: Annotated[
        tuple[int, int, int] | None, Option(help="Also estimate kgraph's kernel with this tile: M N K.")
    ] = None,
    skip_unsupported: Annotated[bool, Option("--skip-unsupported", help="Only warn of such logic files.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the answers as JSON.")] = False,
) -> None:
    """Say which rocBLAS or hipBLASLt solution would run a column-major GEMM on a GPU, and why."""
    from kgraph.cli import answers

    hardware = answers.hardware_named(gpu, cu_count, apu)
    options = {"trans": trans, "dtype": dtype, "out_dtype": out_dtype, "batch": batch, "beta": beta}
    asked = answers.questions(problem, {name: value for name, value in options.items() if value is not None})
    answers.report(asked, logic, hardware, skip_unsupported, as_json, tile)
    if asked.errors:
        raise Exit(2)
