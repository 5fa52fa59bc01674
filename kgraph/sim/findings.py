"""What the checker reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from kgraph.errors import KGraphError
from kgraph.graph.dims import Choice
from kgraph.graph.kernel import KernelGraph


class FindingKind(Choice):
    RACE = "race"
    DEADLOCK = "deadlock"
    OUT_OF_BOUNDS = "out_of_bounds"
    UNINITIALIZED = "uninitialized"
    UNWRITTEN = "unwritten"


@dataclass(frozen=True)
class Finding:
    """One fault. `ops` are control tags and `threads` their thread numbers, the earlier access first."""

    kind: FindingKind
    message: str
    ops: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    address: str = ""
    _graph: KernelGraph | None = field(default=None, compare=False, repr=False)  # for its picture

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    def _repr_html_(self) -> str:
        return Findings([self])._repr_html_()


class Findings(list[Finding]):
    """A list that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        from kgraph.viz.displays import findings_html

        return findings_html(self)


class CheckError(KGraphError):
    """The simulator found faults in a kernel. They are in `findings`."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__("\n".join(["the kernel is not safe to run:", *(f"  {finding}" for finding in findings)]))
        self.findings = Findings(findings)
