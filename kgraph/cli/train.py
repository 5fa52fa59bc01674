"""`kgraph train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    sources: Annotated[list[Path], Argument(help="Tuning databases, or Composable Kernel's benchmarks as .csv.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Write the ranker to this file.")] = None,
    test: Annotated[list[Path] | None, Option(help="Also score on these shapes, which are never fitted.")] = None,
    hardware: Annotated[str | None, Option(help="Use the trials of the device with this in its name.")] = None,
    folds: Annotated[int, Option(help="How many folds the cross-validation has.")] = 5,
    trees: Annotated[int, Option(help="How many trees to fit.")] = 400,
    seed: Annotated[int, Option(help="The seed of the folds and the fitting.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON, with each problem's.")] = False,
) -> None:
    """Fit a ranker to measured kernels, and say how close its first picks, and the model's, come to the best."""
    import json

    import kgraph as kg
    from kgraph.errors import ArgumentError
    from kgraph.planning import tuning

    if output and output.resolve() in [path.resolve() for path in (*sources, *(test or ()))]:
        raise ArgumentError(f"--output would overwrite the measurements in {output}")
    result = tuning.train(sources, test=test or (), hardware=hardware, folds=folds, trees=trees, seed=seed)
    if output:
        kg.save(result.ranker, output)
    parts = {"cross_validated": result.cross_validated, "held_out": result.held_out}
    if as_json:
        print(json.dumps({"hardware": result.ranker.hardware, **parts}, default=vars, indent=2))
        return
    print(f"speed of the first pick over the best measured, on {result.ranker.hardware}")
    for name, scores in parts.items():
        if scores and scores.learned:
            print(f"{name.replace('_', '-')}, {len(scores.learned.by_problem)} problem(s)\n{scores}")
    if result.held_out and result.held_out.learned and result.held_out.learned.unmeasured:
        print("to measure the missing picks, run kgraph tune on the held-out shapes with --ranker")
