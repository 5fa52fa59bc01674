"""Plans: the launches that solve a problem, as a control graph."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from types import MappingProxyType
from typing import Any

from kgraph.analysis.binding import Sizes, checked_scalar, match_arguments, sizes_or_none
from kgraph.analysis.shared import shared_memory
from kgraph.analysis.slow_paths import slow_paths
from kgraph.errors import ArgumentError, GraphError, LimitError
from kgraph.files import write_atomically
from kgraph.graph import dims, ops
from kgraph.graph.composing import tracer
from kgraph.graph.indexing import symbols_of
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.origins import Origin
from kgraph.graph.parameters import Parameter
from kgraph.graph.sizes import Size, in_terms_of
from kgraph.plans.binding import Binding, Interface, arguments_of, steps_of
from kgraph.plans.calling import bound, prepare, prepared, spelling
from kgraph.plans.execution import Simulation
from kgraph.plans.stage import Stage
from kgraph.plans.workspace import Workspace, lay_out
from kgraph.runtime.arrays import ArraySpec, describe
from kgraph.runtime.calls import WORKSPACE, Call
from kgraph.runtime.pytorch import behind_autograd, is_compiling
from kgraph.runtime.repeats import Repeat, recognised
from kgraph.settings import integer, plain
from kgraph.sim.run import MAX_SECONDS
from kgraph.transforms.editing import add_op, append, update_op

Check = Callable[[dict[str, Any], dict[str, Any]], None]


class Reasons(str):
    """Text that a notebook shows as lines, and not in quotes."""

    def _repr_html_(self) -> str:
        from kgraph.viz.displays import text_html

        return text_html(self)


class Plan:
    """A sequence of launches. Call it with arguments in order or by name; it allocates outputs and `workspace`.

    NumPy arrays run in the simulator, and GPU arrays on their GPU. Gives the output, or a tuple of them.
    Inside a `lang.plan`, a call adds its launches and its buffers to that plan.
    """

    is_valid = True
    _max_seconds = MAX_SECONDS  # for the simulation of each launch
    _planned_for: Mapping[str, Any] = MappingProxyType({})  # the sizes and examples by which its settings were chosen

    def __init__(
        self,
        signature: ops.Kernel,
        steps: Sequence[ops.Launch | str],
        *,
        buffers: Sequence[Parameter] = (),
        reasons: Sequence[str] = (),
        sizes: Sizes | None = None,
        defaults: Mapping[str, Any] | None = None,
        may_alias: Collection[str] = (),
        broadcast: Collection[str] = (),
        problem: Any = None,
        id: str | None = None,
    ) -> None:
        """A step is a launch, or the name of a tensor to clear. `sizes` gives the plan's symbols their values."""
        self._interface = Interface(signature, tuple(buffers), sizes or {}, may_alias, broadcast)
        self._reasons, self._defaults, self.problem, self.id = reasons, defaults or {}, problem, id
        offsets, total = lay_out({b.name: elements_of(b, sizes or {}) * b.dtype.bytes for b in buffers})
        self.graph, self.workspace = _control_graph(self._interface, steps, offsets), Workspace(total_bytes=total)
        self._launched: tuple[int, list[ops.Launch]] = (-1, [])  # at this count of the graph's edits

    @classmethod
    def _of(cls, stage: Stage, **settings: Any) -> Plan:
        return cls(ops.Kernel(stage.name, stage.parameters), [ops.Launch(stage)], **settings)

    def _set_origins(self, own: Origin | None, steps: Sequence[Origin | None]) -> None:
        for op, origin in zip(self.graph.control.nodes(), [own, *steps], strict=True):
            self.graph.control.set_origin(op, origin)

    def _launches(self) -> list[ops.Launch]:
        if self._launched[0] != self.graph.edits:
            self._launched = self.graph.edits, [step for _, step in steps_of(self.graph) if not isinstance(step, str)]
        return self._launched[1]

    @property
    def _edits(self) -> tuple[Any, ...]:
        """Changes whenever the plan would run something else."""
        launches, edits = self._launches(), self._launched[:1]
        for launch in launches:
            edits += launch.stage._edits
        return edits

    @property
    def _binding(self) -> Binding:
        return bound(self, self._edits)

    @property
    def stages(self) -> list[Stage]:
        """The kernels, in the order in which they are launched."""
        return [launch.stage for launch in self._launches() if not launch.implicit]

    @property
    def binary(self) -> bytes:
        """The machine code of a plan of one kernel."""
        if len(self._launches()) != 1:
            raise ArgumentError(f"{self!r} does not have just one binary; use kg.compile(stage.graph) for each stage")
        return self._launches()[0].stage._built().binary.code

    @property
    def registers(self) -> int:
        """The most that a thread has in any of its kernels, once they are compiled."""
        return max((launch.stage._built().binary.registers for launch in self._launches()), default=0)

    @property
    def spilled_bytes(self) -> int:
        """The most that a thread spills in any of its kernels, once they are compiled."""
        return max((launch.stage._built().binary.spilled_bytes for launch in self._launches()), default=0)

    def __repr__(self) -> str:
        stages = ", ".join(stage.name for stage in self.stages) or "empty"
        return f"<Plan {self.id}: {stages}>" if self.id else f"<Plan: {stages}>"

    def __str__(self) -> str:
        lowered = [stage for stage in self.stages if stage._is_lowered]
        return "\n".join([repr(self), *(f"  {line}" for stage in lowered for line in slow_paths(stage.graph))])

    def _repr_html_(self) -> str:
        from kgraph.viz.displays import plan_html

        return plan_html(self)

    def explain(self) -> str:
        """What was chosen and why; its estimate, if its sizes are known; and the passes of each stage."""
        from kgraph.plans.estimating import estimate_plan

        lines = list(self._reasons)
        with contextlib.suppress(ArgumentError, GraphError, LimitError):
            lines.append(repr(estimate_plan(self, {}, {})))
        for number, stage in enumerate(self.stages):
            threads, shared = stage.graph.kernel.threads, shared_memory(stage.graph).total / 1024
            lines.append(f"stage {number}: {stage.name}, {threads} threads, {shared:.0f} KiB of shared memory")
            lines += [f"  {note}" for note in (*slow_paths(stage.graph), *stage._result().notes)]
        return Reasons("\n".join(lines))

    def report(self, path: str | PathLike[str], sizes: Sizes | None = None) -> None:
        """Write one HTML page that works offline: why this kernel, each pass, the analyses and the source."""
        from kgraph.viz.report import write_report

        write_report(self, path, sizes)

    def export(
        self,
        path: str | PathLike[str],
        *,
        main: bool = False,
        sizes: Sizes | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Write one CUDA or HIP file with the kernels and a C++ launcher; with `main`, also a check and a timing.

        `sizes` and `inputs` give main its values for symbols, and for scalars and tables.
        """
        from kgraph.export import export_source

        write_atomically(path, export_source(self, path, main, sizes or {}, inputs or {}))

    def __call__(self, /, *args: Any, sizes: Sizes | None = None, workspace: Any = None, **keywords: Any) -> Any:
        if workspace is None and (results := self._repeated(args, keywords, sizes)) is not None:
            return results[0] if len(results) == 1 else tuple(results)
        return self._run(args, keywords, sizes, workspace)

    def _repeated(
        self,
        args: tuple[Any, ...],
        keywords: Mapping[str, Any],
        sizes: Sizes | None,
        track: Callable[[Repeat, dict[str, Any], Sequence[str]], Any] | None = None,
    ) -> Any:
        """The results, or None if the call must go the long way. `track` makes a call whose gradient is wanted."""
        if sizes is not None and type(sizes) is not dict:
            return None
        values = (*args, *keywords.values(), *(sizes or {}).values()) if keywords or sizes else args
        if not (seen := recognised(values)) or tracer.get():
            return None
        way = spelling(self, self._edits, len(args), tuple(keywords), tuple(sizes or ()))
        if way.implied and not (seen := recognised(values := values + way.implied)):
            return None
        key, tensors, addresses, is_tracked = seen
        if not is_tracked:
            return (repeat := way.repeat_for(*key)) and repeat(tensors, addresses)
        if track and (repeat := way.repeat_for(*key)):
            return track(repeat, dict(zip(way.names, values, strict=True)), way.tensors)
        return None

    def _run(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        sizes: Sizes | None,
        workspace: Any,
        check: Check | None = None,
    ) -> Any:
        """`check` sees the arguments and the symbols' values before anything is written."""
        if is_compiling():
            return sys.modules["torch"].compiler.disable(self._run)(args, keywords, sizes, workspace, check)
        if (tracing := tracer.get()) and workspace is None:
            return tracing.inline(self, args, keywords, sizes)
        sizes = sizes_or_none(sizes)
        sizes = {symbol: integer(f"the size {symbol}", size) for symbol, size in (sizes or {}).items()}
        signature = self._interface.signature
        given = match_arguments(signature, args, keywords, self._defaults)
        if workspace is not None:
            given[WORKSPACE] = workspace
        written = [parameter.name for parameter in signature.parameters if parameter.is_written]
        behind_autograd(partial(self._execute, sizes, check), given, [*written, WORKSPACE])
        return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)

    def _execute(self, sizes: Sizes, check: Check | None, given: dict[str, Any]) -> None:
        signature, workspace = self._interface.signature, given.pop(WORKSPACE, None)
        raw: dict[str, Any] = {}
        specs: dict[str, ArraySpec] = {}
        for parameter in signature.parameters:
            if not parameter.is_tensor:
                scalar = checked_scalar(parameter, plain(parameter.name, given[parameter.name]))
                raw[parameter.name] = given[parameter.name] = scalar
            elif parameter.name in given:
                specs[parameter.name], raw[parameter.name] = describe(given[parameter.name])
        known = {**sizes, **{name: raw[name] for name in self._sizing_scalars}}
        execution = prepared(self, self._edits, tuple(specs.items()), tuple(known.items()))
        if check:
            check(given, execution.values)
        execution.run(given, raw, workspace)

    def _for_arrays(self, specs: Mapping[str, ArraySpec], sizes: Sizes | None = None) -> Call | Simulation:
        """The quickest call for such arrays. Its kernels are already lowered, compiled and loaded."""
        return prepare(self, self._edits, specs, sizes or {})

    def _with_stages(self, change: Callable[[Stage], Stage]) -> Plan:
        twin = copy.copy(self)
        twin.graph, twin._launched = self.graph.copy(), (-1, [])
        for op in twin.graph.control.find(ops.Launch):
            update_op(twin.graph, op, stage=change(twin.graph.control[op].stage))
        return twin

    def _with_sizes(self, sizes: Sizes) -> Plan:
        """The same launches, with these `sizes` in place of the problem's. A call's arrays give the others."""
        twin = copy.copy(self)
        twin._interface = self._interface._replace(sizes=sizes)
        return twin

    @cached_property
    def _sizing_scalars(self) -> set[str]:
        """The scalars on which a shape or a grid depends."""
        scalars = {p.name for p in self._interface.signature.parameters if not p.is_tensor}
        names = set(self._binding.symbols)
        for launch in self._binding.launches if scalars else ():
            graph = launch.stage._reference
            names |= symbols_of(*(launch.value(graph.coordinates[axis].size) for axis in graph.launch_axes()))
        return names & scalars


def elements_of(parameter: Parameter, sizes: Sizes) -> Any:
    """As a number, or as a formula in the problem's own symbols."""
    return math.prod(in_terms_of(length, sizes) for length in parameter.shape)


def _control_graph(interface: Interface, steps: Sequence[ops.Launch | str], offsets: Mapping[str, Size]) -> KernelGraph:
    graph, declared = KernelGraph(), interface.declared
    tensors = {
        p.name: graph.coordinates.add(
            dims.User(p.name, size=elements_of(p, interface.sizes), offset=offsets.get(p.name))
        )
        for p in declared.values()
        if p.is_tensor
    }

    def operation(step: ops.Launch | str) -> int:
        if isinstance(step, str):
            return add_op(graph, ops.Fill(), writes=tensors[step])
        launch, arguments = add_op(graph, step), arguments_of(step, declared)
        for role, used in (
            ("reads", [p for p in step.stage.parameters if p.is_read]),
            ("writes", [p for p in step.stage.parameters if p.is_written]),
        ):
            for number, parameter in enumerate(used):
                graph.mapper.connect(launch, tensors[arguments[parameter.name]], role, number)
        return launch

    append(graph, graph.control.add(interface.signature), [operation(step) for step in steps])
    return graph
