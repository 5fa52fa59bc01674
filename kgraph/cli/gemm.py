"""`kgraph gemm`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def gemm(
    m: Annotated[int, Argument(help="Rows of A and of the result.")],
    n: Annotated[int, Argument(help="Columns of B and of the result.")],
    k: Annotated[int, Argument(help="Columns of A, and rows of B.")],
    dtype: Annotated[str, Option(help="f16, bf16 or f32.")] = "bf16",
    layout: Annotated[str, Option(help="r (row-major) or c (column-major), for A, B and the result.")] = "rcr",
    batch: Annotated[int, Option(help="How many products.")] = 1,
    tile: Annotated[tuple[int, int, int] | None, Option(help="Force the tile: M N K.")] = None,
    num_stages: Annotated[int | None, Option(help="Force the depth of the copy pipeline.")] = None,
    target: Annotated[str | None, Option(help="The hardware to plan for.")] = None,
    source: Annotated[Path | None, Option(help="Write the kernel's source to this file.")] = None,
    picture: Annotated[Path | None, Option(help="Draw the lowered graph: .svg, .png, .pdf or .dot.")] = None,
    save: Annotated[Path | None, Option(help="Write the plan to this file, for check, analyze and emit.")] = None,
    run: Annotated[bool, Option(help="With --no-run, only plan and write files.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Plan a GEMM, run it on the GPU or else in the simulator, and check it against a reference."""
    import kgraph as kg
    from kgraph.cli.trial import report, try_gemm
    from kgraph.files import write_atomically

    problem = kg.Gemm(m, n, k, dtype, layout, batch=batch)
    plan = kg.plan(problem, target, tile=tile, num_stages=num_stages)
    if save:
        kg.save(plan, save)
    if picture:
        plan.stages[0].graph.draw(picture)
    if source:
        write_atomically(source, plan.stages[0].source())
    described = {"m": m, "n": n, "k": k, "batch": batch, "dtype": problem.dtype, "layout": problem.layout}
    heading = f"GEMM {f'{batch} x ' * (batch != 1)}{m} x {n} x {k}, {problem.dtype}, layout {problem.layout}"
    report(described, heading, plan, try_gemm(problem, plan) if run else None, as_json)
