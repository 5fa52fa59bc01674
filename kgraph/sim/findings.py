"""What the checker reports."""

from __future__ import annotations

from dataclasses import dataclass

from kgraph.errors import KGraphError
from kgraph.graph.dims import Choice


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

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class CheckError(KGraphError):
    """The simulator found faults in a kernel. They are in `findings`."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__("\n".join(["the kernel is not safe to run:", *(f"  {finding}" for finding in findings)]))
        self.findings = findings
