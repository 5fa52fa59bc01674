"""Pipelines: lists of passes as data, and the history of running one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from kgraph.errors import NotApplicable, PassError
from kgraph.graph.kernel import KernelGraph


@dataclass(frozen=True)
class Step:
    """A pass with its options. A kernel stays right without any step that is `optimising`."""

    run: Callable[..., KernelGraph]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    optimising: bool = True

    @property
    def name(self) -> str:
        return self.run.__name__

    def __str__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.options.items() if isinstance(value, int | str))
        return f"{self.name}({', '.join(shown)})"


class History(Sequence[KernelGraph]):
    """The graph as it was built, and after each pass that applied. Index it by position or by a pass's name."""

    def __init__(self, built: KernelGraph) -> None:
        self._graphs = [built]
        self.names = ["build"]
        self.skipped: dict[str, str] = {}  # each pass that did not apply, and why

    def __len__(self) -> int:
        return len(self._graphs)

    @overload
    def __getitem__(self, key: int | str) -> KernelGraph: ...
    @overload
    def __getitem__(self, key: slice) -> list[KernelGraph]: ...
    def __getitem__(self, key: int | str | slice) -> KernelGraph | list[KernelGraph]:
        if not isinstance(key, str):
            return self._graphs[key]
        if key not in self.names:
            why = (
                f"did not apply: {self.skipped[key]}"
                if key in self.skipped
                else f"is not among {', '.join(self.names)}"
            )
            raise PassError(f"{key} {why}")
        return self._graphs[self.names.index(key)]

    def __repr__(self) -> str:
        return f"<History: {', '.join(self.names)}>"


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[Step, ...]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))

    def run(self, graph: KernelGraph) -> History:
        graph.validate()
        history = History(graph.copy())
        for step in self.steps:
            try:
                history._graphs.append(step.run(history[-1], **step.options))
                history.names.append(step.name)
            except NotApplicable as reason:
                history.skipped[step.name] = str(reason)
        return history

    def without(self, *names: str) -> Pipeline:
        self._check(*names)
        return Pipeline(tuple(step for step in self.steps if step.name not in names))

    def with_options(self, name: str, /, **options: Any) -> Pipeline:
        self._check(name)
        return Pipeline(
            tuple(replace(s, options={**s.options, **options}) if s.name == name else s for s in self.steps)
        )

    def after(self, name: str) -> Pipeline:
        """The steps that follow one, to finish a graph taken from a history."""
        self._check(name)
        return Pipeline(self.steps[[step.name for step in self.steps].index(name) + 1 :])

    def unoptimised(self) -> Pipeline:
        return Pipeline(tuple(step for step in self.steps if not step.optimising))

    def _check(self, *names: str) -> None:
        known = [step.name for step in self.steps]
        if unknown := [name for name in names if name not in known]:
            raise PassError(f"the pipeline has no {', '.join(unknown)}; its passes are {', '.join(known)}")
