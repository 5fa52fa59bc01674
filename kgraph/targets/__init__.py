"""Hardware as data. Passes ask a target's record, and never compare its name."""

from kgraph.errors import ArgumentError
from kgraph.graph.kernel import KernelGraph
from kgraph.targets.hopper import SM_90
from kgraph.targets.records import Target

__all__: list[str] = []

DEFAULT_TARGET = SM_90.name
_TARGETS = {target.name: target for target in (SM_90,)}


def get_target(name: str) -> Target:
    if name not in _TARGETS:
        raise ArgumentError(f"unknown target {name!r}; the known targets are: {', '.join(_TARGETS)}")
    return _TARGETS[name]


def target_of(graph: KernelGraph) -> Target:
    return get_target(graph.kernel.target or DEFAULT_TARGET)
