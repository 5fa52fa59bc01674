"""`kgraph bench`."""

import json
import statistics
from typing import Annotated, Any

from typer import Argument, Option

from kgraph.errors import ArgumentError

_GPU_SUITES = (
    "gemm-large",
    "gemm-skinny",
    "gemm-ragged",
    "gemm-fused",
    "attention",
    "attention-backward",
    "decode",
    "host",
)
_HELP = f"Any of {', '.join(_GPU_SUITES)} (the default is all of those); toolchain and features need no GPU."


def bench(
    suites: Annotated[list[str] | None, Argument(help=_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure kgraph beside its peers, checking each result first. A ratio above 1 means that kgraph is faster."""
    from rich.console import Console
    from rich.table import Table

    from kgraph.bench import attention, gemm
    from kgraph.bench.features import features
    from kgraph.bench.toolchain import toolchain

    runners: dict[str, Any] = {"gemm-large": gemm.large, "gemm-skinny": gemm.skinny, "gemm-ragged": gemm.ragged}
    runners |= {"gemm-fused": gemm.fused, "host": gemm.host, "toolchain": toolchain, "features": features}
    runners |= {"attention": attention.forward, "attention-backward": attention.backward, "decode": attention.decode}
    if unknown := [name for name in suites or () if name not in runners]:
        raise ArgumentError(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(runners)}")
    report = {}
    for name in suites or _GPU_SUITES:
        results = list(runners[name]())
        mean = statistics.geometric_mean(result.ratio for result in results)
        report[name] = {
            "geometric_mean": mean,
            "workloads": [vars(result) | {"ratio": result.ratio} for result in results],
        }
        table = Table(name, *results[0].seconds, "ratio", "", box=None, caption=f"geometric mean {mean:.3f}\n")
        for result in results:
            table.add_row(result.workload, *map(_duration, result.seconds.values()), f"{result.ratio:.3f}", result.note)
        if not as_json:
            Console().print(table)
    if as_json:
        print(json.dumps(report, indent=2))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 0.01 else f"{seconds:.3f} s"
