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
    "conv",
    "conv-data",
    "conv-weights",
    "gemm-sm80",
    "attention-sm80",
    "attention-backward-sm80",
    "host",
)
_HELP = f"""Any of {", ".join(_GPU_SUITES)} (the default is all of those), and counters.
These need no GPU: toolchain, features, choosing, scaling, pictures."""


def bench(
    suites: Annotated[list[str] | None, Argument(help=_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure kgraph beside its peers, checking each result first. A ratio above 1 means that kgraph is faster."""
    from rich.console import Console
    from rich.table import Table

    from kgraph.bench import attention, conv, gemm
    from kgraph.bench.choosing import choosing
    from kgraph.bench.counters import counters
    from kgraph.bench.features import features
    from kgraph.bench.pictures import pictures
    from kgraph.bench.scaling import scaling
    from kgraph.bench.toolchain import toolchain

    runners: dict[str, Any] = {"gemm-large": gemm.large, "gemm-skinny": gemm.skinny, "gemm-ragged": gemm.ragged}
    runners |= {"gemm-fused": gemm.fused, "host": gemm.host, "toolchain": toolchain, "features": features}
    runners |= {"attention": attention.forward, "attention-backward": attention.backward, "decode": attention.decode}
    runners |= {"conv": conv.forward, "conv-data": conv.data, "conv-weights": conv.weights}
    runners |= {"gemm-sm80": gemm.large_for_sm_80, "attention-sm80": attention.forward_for_sm_80}
    runners |= {"attention-backward-sm80": attention.backward_for_sm_80}
    listings: dict[str, Any] = {"choosing": choosing, "counters": counters, "scaling": scaling}  # these have no peer
    listings["pictures"] = pictures
    if unknown := [name for name in suites or () if name not in runners | listings]:
        raise ArgumentError(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(runners | listings)}")
    report: dict[str, Any] = {}
    for name in suites or _GPU_SUITES:
        if name in listings:
            rows = report[name] = list(listings[name]())
            table = Table(*rows[0], box=None)
            for row in rows:
                table.add_row(*(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values()))
        else:
            results = list(runners[name]())
            mean = statistics.geometric_mean(result.ratio for result in results)
            workloads = [vars(result) | {"ratio": result.ratio} for result in results]
            report[name] = {"geometric_mean": mean, "workloads": workloads}
            table = Table(name, *results[0].seconds, "ratio", "", box=None, caption=f"geometric mean {mean:.3f}\n")
            for each in results:
                table.add_row(each.workload, *map(_duration, each.seconds.values()), f"{each.ratio:.3f}", each.note)
        if not as_json:
            Console().print(table)
    if as_json:
        print(json.dumps(report, indent=2))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 0.01 else f"{seconds:.3f} s"
