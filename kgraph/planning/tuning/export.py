"""The fastest kernel of each problem, as a selection library."""

from __future__ import annotations

from kgraph.errors import ArgumentError
from kgraph.planning import selection
from kgraph.planning.selection import predicates
from kgraph.planning.tuning import subjects
from kgraph.planning.tuning.database import SIMULATOR, Database, File, Hardware, fastest, only_hardware


def library(database: File, hardware: str | None = None) -> selection.Library:
    """It answers for the very problems that were tuned. `hardware` is a part of a device's name.

    Selection knows a GPU by its target and multiprocessors, so devices that agree in both need a library each.
    The simulator's results are filed under the processor "simulator", which no GPU has.
    """
    with Database(database) as store:
        kinds: dict[tuple[str, int], list[Hardware]] = {}
        for found in store.hardware(hardware):
            processor = SIMULATOR if found.device == SIMULATOR else found.target
            kinds.setdefault((processor, found.multiprocessors), []).append(found)
        rows = []
        for (processor, count), devices in kinds.items():
            trials = store.trials(only_hardware(devices))
            if best := {problem: trial for problem in trials if (trial := fastest(trials[problem].values()))}:
                rows.append((predicates.Processor(processor) & predicates.CUCount(count), subjects.table(best)))
    if not rows:
        raise ArgumentError(f"{database} has no successful trial{f' on {hardware!r}' * bool(hardware)} to export")
    return selection.HardwareRows(rows)
