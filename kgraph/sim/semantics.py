"""The table that gives each kind of operation its meaning."""

from __future__ import annotations

from functools import singledispatch

from kgraph.errors import GraphError
from kgraph.graph import ops
from kgraph.sim.state import Steps, Threads


@singledispatch
def execute(op: ops.Operation, threads: Threads) -> Steps | None:
    """Run one operation. One that can wait, or holds others, is a generator."""
    raise GraphError(f"the simulator cannot run {threads.launch.graph.control.describe(threads.op)} inside a kernel")
