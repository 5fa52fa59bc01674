"""One call of a plan, for arrays of known shapes and strides; and running it in the simulator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kgraph.analysis.binding import check_dtype, checked_scalar, refuse_assumption, shape_of, value_of
from kgraph.dtypes import DType
from kgraph.graph.parameters import Access, Parameter
from kgraph.plans.binding import Binding, BoundLaunch
from kgraph.plans.stage import Stage, unmet_assumption
from kgraph.runtime.arrays import CPU, ArraySpec, common_device, host_view, library_of, refuse_read_only
from kgraph.runtime.calls import WORKSPACE, workspace_address
from kgraph.runtime.overlaps import Overlaps
from kgraph.sim.findings import CheckError
from kgraph.sim.run import MAX_SECONDS, check_affordable, run


class Execution:
    """Making one checks the arrays against the plan. `specs` has every tensor, as the kernels see it."""

    def __init__(
        self,
        binding: Binding,
        given: Mapping[str, ArraySpec],
        sizes: Mapping[str, Any],
        defaults: Mapping[str, float] | None = None,
    ) -> None:
        self.binding, self.given, self.sizes, self.device = binding, given, sizes, common_device(given)
        broadcast = binding.interface.broadcast
        for name, spec in given.items():
            check_dtype(binding.declared[name], spec.dtype)
        self.values = binding.values({n: x.shape for n, x in given.items() if n not in broadcast}, sizes)

        def seen(p: Parameter) -> ArraySpec:
            if p.name not in given:
                return ArraySpec.dense(self.device, p.dtype, shape_of(p, self.values), p.order)
            return (
                given[p.name].broadcast_to(shape_of(p, self.values), p.name) if p.name in broadcast else given[p.name]
            )

        self.specs = {name: seen(p) for name, p in binding.declared.items() if p.is_tensor}
        self.defaults = defaults or {}  # of scalars, for its table to keep
        self.zeroed = _start_at_zero(binding) - given.keys()

    def specs_of(self, launch: BoundLaunch) -> dict[str, ArraySpec]:
        return {name: self.specs[tensor] for name, tensor in launch.tensors.items()}

    def stage_for(self, launch: BoundLaunch) -> Stage:
        """The one that runs, which is lowered to suit the arrays."""
        stage = launch.stage._suited_to(specs := self.specs_of(launch))
        if assumption := unmet_assumption(stage.graph.kernel, specs):
            raise refuse_assumption(stage.graph.kernel, assumption)
        return stage

    @property
    def kernels(self) -> list[Any]:
        """Two calls for which this is equal run the same kernels. It lowers nothing."""
        return [
            (x.stage._program, x.stage.pipeline, [spec.storage for spec in self.specs_of(x).values()])
            for x in self.binding.launches
        ]


class Simulation:
    """A call with arrays on the CPU. Making one raises whatever does not depend on their addresses and contents."""

    def __init__(
        self, call: Execution, max_seconds: float = MAX_SECONDS, noise: Callable[[Any], Any] | None = None
    ) -> None:
        self._noise = noise
        self._call, self._binding, self.values, self._max_seconds = call, call.binding, call.values, max_seconds
        self._written = [name for name in call.given if call.binding.declared[name].is_written]
        self._overlaps = Overlaps(
            {x: call.specs[x] for x in call.given}, self._written, call.binding.interface.may_alias
        )
        self._launches = {x: (call.stage_for(x).graph, x.numbers(call.values)) for x in call.binding.launches}
        self._constants = {launch: self._constants_of(launch) for launch in self._launches}
        for launch in (x for x in call.binding.steps[1:] if not isinstance(x, str)):
            check_affordable(*self._launches[launch], max_seconds)  # so that a refusal does not wait for other stages

    def _constants_of(self, launch: BoundLaunch) -> dict[str, int | float]:
        return {
            p.name: checked_scalar(p, given if isinstance(given, float) else value_of(given, self.values))
            for p in launch.stage.parameters
            if not isinstance(given := launch.arguments[p.name], str)
        }

    def __call__(self, arguments: Any, raw: tuple[Any, ...]) -> None:
        names = [parameter.name for parameter in self._binding.interface.signature.parameters]
        self.run(dict(zip(names, arguments, strict=True)), dict(zip(names, raw, strict=True)))

    def run(self, given: dict[str, Any], raw: dict[str, Any], workspace: Any = None) -> None:
        """`given` gains the outputs that it lacks. In `raw`, an array's entry is its address."""
        call, interface = self._call, self._binding.interface
        for name in self._written:
            refuse_read_only(name, library_of(given[name]).on_host(given[name]))
        self._overlaps.check(raw)
        like = given[next(iter(call.given))] if call.given else np.empty(0)
        library = library_of(like)
        for p in (p for p in interface.signature.parameters if p.is_tensor and p.name not in call.given):
            given[p.name] = library.empty_in_order(like, call.specs[p.name].shape, p.dtype, p.order)
            if p.name in call.zeroed:
                library.clear(given[p.name])
        arrays = given | self._buffers(raw, workspace)
        arrays |= {name: host_view(arrays[name], spec) for name, spec in call.specs.items()}
        for step in self._binding.steps:
            if isinstance(step, str):
                arrays[step][...] = 0
            else:
                self._simulate(step, arrays)

    def _buffers(self, raw: dict[str, Any], workspace: Any) -> dict[str, np.ndarray]:
        call, binding = self._call, self._binding
        if not (size := value_of(binding.workspace_bytes, self.values)) or workspace is None:
            workspace = library_of(np.empty(0)).empty(None, (size,), DType.U8)
        else:
            specs = {x: call.specs[x] for x in call.given} | {WORKSPACE: ArraySpec(CPU, DType.U8, (size,), (1,))}
            Overlaps(specs, [WORKSPACE], ()).check(raw | {WORKSPACE: workspace_address(workspace, size, CPU)})
            refuse_read_only(WORKSPACE, library_of(workspace).on_host(workspace))
        memory = library_of(workspace).on_host(workspace).reshape(-1).view(np.uint8)
        return {
            name: memory[value_of(offset, self.values) :][: call.specs[name].bytes].view(call.specs[name].dtype.numpy)
            for name, offset in binding.offsets.items()
        }

    def _simulate(self, launch: BoundLaunch, arrays: Mapping[str, Any]) -> None:
        (graph, sizes), constants = self._launches[launch], self._constants[launch]
        arguments: dict[str, Any] = {
            name: constants[name] if name in constants else arrays[x] for name, x in launch.arguments.items()
        }
        results, findings = run(graph, arguments, sizes, self._max_seconds, noise=self._noise, prints=not self._noise)
        if findings:
            raise CheckError(findings)
        for name, result in results.items():
            arguments[name][...] = result


def _start_at_zero(binding: Binding) -> set[str]:
    """The outputs that are cleared if they are allocated: sums, and those that may be only partly written."""
    uses = [(x.tensors[p.name], p.access) for x in binding.launches for p in x.stage.parameters if p.is_written]
    updates = Counter(name for name, access in uses if access is not Access.OUT)
    # Two kernels that update a tensor share the work out.
    partly_written = {name for name, count in updates.items() if count == 1 and (name, Access.OUT) not in uses}
    sums = {name for name, p in binding.declared.items() if p.access is Access.ACCUMULATE}
    return sums | partly_written - {step for step in binding.steps if isinstance(step, str)}
