"""The problems that are products, GEMM and convolution, under one planner."""

from __future__ import annotations

from collections.abc import Mapping

from kgraph.graph.parameters import Storage
from kgraph.planning.conv import Conv
from kgraph.planning.conv import planner as conv
from kgraph.planning.gemm import Gemm
from kgraph.planning.gemm import planner as gemm
from kgraph.planning.gemm.choice import Wishes
from kgraph.planning.gemm.space import Forced, Space, space_of
from kgraph.planning.plan import Plan
from kgraph.runtime.driver import chosen_target

Problem = Gemm | Conv


def candidates(problem: Problem, target: str | None = None, multiprocessors: int | None = None) -> Space:
    """Every kernel that `kg.plan` would consider, here or on a GPU of that many multiprocessors."""
    hardware = chosen_target(target)
    hardware = hardware.with_multiprocessors(multiprocessors or hardware.multiprocessors)
    work = gemm.workload(problem, hardware) if isinstance(problem, Gemm) else conv.workload(problem, hardware)
    return space_of(work, hardware, Forced())


def plan_problem(
    problem: Problem, target: str | None, wishes: Wishes, storage: Mapping[str, Storage] | None = None
) -> Plan:
    hardware = chosen_target(target)
    if isinstance(problem, Gemm):
        return gemm.plan_gemm(problem, hardware, wishes, storage)
    return conv.plan_conv(problem, hardware, wishes, storage)
