"""One kernel of a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

from kgraph.analysis.binding import Sizes
from kgraph.graph import ops
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Parameter, Storage
from kgraph.passes import History, Pipeline
from kgraph.runtime.arrays import Form
from kgraph.runtime.calls import Call, unmet_assumption
from kgraph.runtime.launch import Executable


class Stage:
    """`graph` is the thread-level graph that runs, edits included; `history` is the graph after each pass.

    A program given as a function, with its `parameters`, is built and lowered only when it is first needed.
    """

    def __init__(
        self,
        program: KernelGraph | Callable[[], KernelGraph],
        pipeline: Pipeline,
        storage: Mapping[str, Storage] | None = None,
        parameters: tuple[Parameter, ...] = (),
    ) -> None:
        self._program, self._pipeline, self._storage = program, pipeline, storage
        self._executable: Executable | None = None
        self.name, self.parameters = "kernel", parameters
        self.family: Any = None  # in attention's plans: the family, and the kernel that was selected
        self.kernel: Any = None
        if isinstance(program, KernelGraph):
            self.name, self.parameters = program.kernel.name, self.history[0].kernel.parameters

    def __repr__(self) -> str:
        return f"<Stage {self.name}>"

    @cached_property
    def history(self) -> History:
        program = self._program if isinstance(self._program, KernelGraph) else self._program()
        if program.kernel.level is ops.Level.THREAD:
            self._pipeline = Pipeline(())
        return (
            self._pipeline.with_options("specialize", storage=self._storage) if self._adapts else self._pipeline
        ).run(program)

    @property
    def graph(self) -> KernelGraph:
        return self.history[-1]

    def source(self) -> str:
        return self._built().source

    @property
    def _adapts(self) -> bool:
        return any(step.name == "specialize" for step in self._pipeline)

    @property
    def _is_lowered(self) -> bool:
        return "history" in vars(self)

    @property
    def _edits(self) -> int:
        return self.graph.edits if self._is_lowered else 0

    def _built(self) -> Executable:
        if self._executable is None or self._executable.edits != self.graph.edits:
            self._executable = Executable(self.graph)
        return self._executable

    def _call(self, forms: dict[str, Form], sizes: Sizes, may_alias: Collection[str] = ()) -> Call:
        """Arrays that do not meet this kernel's assumptions get the same program, lowered to suit them."""
        stage = self
        if self._adapts and (not self._is_lowered or unmet_assumption(self.graph.kernel, forms)):
            program = self.history[0] if isinstance(self._program, KernelGraph) else self._program
            stage = lowered(program, self._pipeline, tuple((name, form.storage) for name, form in forms.items()))
        return Call(stage.graph, stage._built, forms, sizes, may_alias)


@lru_cache(512)
def lowered(
    program: KernelGraph | Callable[[], KernelGraph], pipeline: Pipeline, storage: tuple[tuple[str, Storage], ...]
) -> Stage:
    """A stage that no caller sees, and so none edits: every call that needs this kernel can share it."""
    return Stage(program, pipeline, dict(storage))
