"""`kgraph tune`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

_PROBLEMS = "M N K; or CSV files with the columns m, n and k; or, with --conv, MIOpenDriver lines or logs of them."


def tune(
    problems: Annotated[list[str] | None, Argument(help=_PROBLEMS)] = None,
    database: Annotated[Path, Option("--database", "--db", help="Where trials are kept.")] = Path("tuning.db"),
    conv: Annotated[bool, Option("--conv", help="Tune convolutions.")] = False,
    dtype: Annotated[str | None, Option(help="Where a file does not say. For a GEMM the default is bf16.")] = None,
    layout: Annotated[str | None, Option(help="Likewise: r or c for A, B and the result (rcr), or NHWC.")] = None,
    batch: Annotated[int | None, Option(help="How many products, where a file does not say.")] = None,
    candidates: Annotated[int, Option(help="How many kernels to measure for each problem.")] = 40,
    ranker: Annotated[Path | None, Option(help="Measure this ranker's first picks too.")] = None,
    device: Annotated[str, Option(help="gpu or simulator.")] = "gpu",
    jobs: Annotated[int | None, Option(help="How many processes compile. The default is one for each core.")] = None,
    scheduler: Annotated[str | None, Option(help="Run on the workers of the Dask cluster at this address.")] = None,
    timeout: Annotated[float, Option(help="The seconds after which a candidate counts as hung.")] = 60,
    retry: Annotated[bool, Option("--retry", help="Measure again the candidates that failed.")] = False,
    seed: Annotated[int, Option(help="Of the spread of candidates.")] = 0,
    export: Annotated[Path | None, Option(help="Write the database's best kernels as a selection library.")] = None,
    hardware: Annotated[str | None, Option(help="Export only for devices with this in their name.")] = None,
) -> None:
    """Measure kernels into a database, and export the best. A run that was stopped goes on where it was."""
    import kgraph as kg
    from kgraph.cli.conv_questions import questions
    from kgraph.errors import ArgumentError
    from kgraph.planning import tuning
    from kgraph.planning.problems import Problem
    from kgraph.planning.tuning.gemm import USUAL
    from kgraph.planning.tuning.subjects import describe

    words = problems or []
    asked: list[Problem]
    options: dict[str, Any] = {"dtype": dtype, "layout": layout, "batch": batch}
    given = {name: value for name, value in options.items() if value is not None}
    if conv:
        if batch is not None:
            raise ArgumentError("--batch is for a GEMM; a convolution's batch is its first size")
        found = questions(words, given)
        if found.errors:
            raise ArgumentError("\n".join(found.errors))
        asked = list(found.problems)
    elif len(words) == 3 and all(word.isdecimal() for word in words):
        m, n, k = map(int, words)
        asked = [kg.Gemm(m, n, k, **USUAL | given)]
    elif (words or export) and not any(word.isdecimal() for word in words):
        asked = [problem for path in words for problem in tuning.read_shapes(path, **given)]
    else:
        raise ArgumentError("give three sizes M N K, or CSV files of shapes, or only --export")
    if export and export.resolve() == database.resolve():
        raise ArgumentError(f"--export would overwrite the database {database}")
    results = {}
    if asked:
        results = tuning.tune(
            asked,
            database,
            candidates,
            device=device,
            jobs=jobs,
            scheduler=scheduler,
            ranker=kg.load(ranker) if ranker else None,
            timeout=timeout,
            retry=retry,
            seed=seed,
        )
    for problem, trials in results.items():
        best, failed = trials[0], [trial for trial in trials if trial.failure]
        outcome = "no kernel worked" if best.failure else f"{best.kernel}, {best.seconds * 1e6:.1f} us"
        print(f"{describe(problem)}: {outcome}, of {len(trials)} tried")
        if failed:
            print(f"  {len(failed)} failed, such as {failed[0].kernel}: {failed[0].failure}")
    if export:
        kg.save(tuning.library(database, hardware), export)
        print(f"wrote {export}")
    if any(trials[0].failure for trials in results.values()):
        raise Exit(1)
