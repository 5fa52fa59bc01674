"""One kernel of a plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kgraph.analysis.binding import Sizes
from kgraph.graph import ops
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Storage
from kgraph.passes import History, Pipeline
from kgraph.runtime.arrays import Form
from kgraph.runtime.calls import Call, unmet_assumption
from kgraph.runtime.launch import Executable


class Stage:
    """`graph` is the thread-level graph that runs, edits included; `history` is the graph after each pass."""

    def __init__(self, program: KernelGraph, pipeline: Pipeline, storage: Mapping[str, Storage] | None = None) -> None:
        self._pipeline = pipeline if program.kernel.level is ops.Level.TILE else Pipeline(())
        self._adapts = any(step.name == "specialize" for step in self._pipeline)
        if storage and self._adapts:
            self._pipeline = self._pipeline.with_options("specialize", storage=storage)
        self.history: History = self._pipeline.run(program)
        self.graph: KernelGraph = self.history[-1]
        self._executable: Executable | None = None
        self._variants: dict[tuple[Storage, ...], Stage] = {}

    def __repr__(self) -> str:
        return f"<Stage {self.graph.kernel.name}: {len(self.history) - 1} passes>"

    def source(self) -> str:
        return self._built().source

    def _built(self) -> Executable:
        if self._executable is None or self._executable.edits != self.graph.edits:
            self._executable = Executable(self.graph)
        return self._executable

    def _call(self, forms: dict[str, Form], sizes: Sizes, may_alias: Collection[str] = ()) -> Call:
        """Arrays that do not meet this kernel's assumptions get the same program, lowered to suit them."""
        stage = self
        if self._adapts and unmet_assumption(self.graph.kernel, forms):
            storage = {name: form.storage for name, form in forms.items()}
            if (key := tuple(storage.values())) not in self._variants:
                self._variants[key] = Stage(self.history[0], self._pipeline, storage)
            stage = self._variants[key]
        return Call(stage.graph, stage._built, forms, sizes, may_alias)
