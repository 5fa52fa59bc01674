"""Plans: the launches that solve a problem, as a control graph."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kgraph.analysis.binding import Sizes, bind_sizes, check_dtype, checked_scalar, match_arguments, shape_of
from kgraph.analysis.shared import shared_memory
from kgraph.graph import dims, ops
from kgraph.graph.indexing import symbols_of
from kgraph.graph.kernel import KernelGraph
from kgraph.graph.parameters import Access
from kgraph.planning.stage import Stage
from kgraph.runtime.arrays import Form, common_device, describe, library_of
from kgraph.runtime.calls import Call
from kgraph.transforms.editing import add_op, append

_REMEMBERED_CALLS = 1024


class Plan:
    """Call it with the kernel's arguments, in order or by name. Outputs that are left out are allocated.

    NumPy arrays run in the simulator, and GPU arrays on their GPU. Gives the output, or a tuple of them.
    """

    def __init__(
        self,
        stage: Stage,
        reasons: Sequence[str] = (),
        sizes: Sizes | None = None,
        defaults: Mapping[str, Any] | None = None,
        may_alias: Collection[str] = (),
    ) -> None:
        self._reasons, self._sizes, self._defaults, self._may_alias = reasons, sizes or {}, defaults or {}, may_alias
        self._signature = ops.Kernel(stage.graph.kernel.name, stage.history[0].kernel.parameters)
        self.graph = KernelGraph()
        launch = add_op(self.graph, ops.Launch(stage))
        append(self.graph, self.graph.control.add(self._signature), [launch])
        for number, parameter in enumerate(self._signature.parameters):
            if parameter.is_tensor:
                tensor = self.graph.coordinates.add(dims.User(parameter.name, size=math.prod(parameter.shape)))
                self.graph.mapper.connect(launch, tensor, dims.User, number)
        sizing = [stage.graph.coordinates[axis].size for axis in stage.graph.launch_axes()]
        sizing += [size for parameter in self._signature.parameters for size in parameter.shape]
        self._sizing_scalars = symbols_of(*sizing) & {parameter.name for parameter in self._signature.parameters}
        self._prepared = lru_cache(_REMEMBERED_CALLS)(self._prepare)
        self._launch_list = lru_cache(1)(lambda edits: self.stages)

    @property
    def stages(self) -> list[Stage]:
        """The kernels, in the order in which they are launched."""
        control = self.graph.control
        return [control[op].stage for op in control.walk(self.graph.root) if isinstance(control[op], ops.Launch)]

    def __repr__(self) -> str:
        return f"<Plan: {', '.join(stage.graph.kernel.name for stage in self.stages)}>"

    def explain(self) -> str:
        """What was chosen and why; and for each stage, the passes that applied and why the others did not."""
        lines = list(self._reasons)
        for number, stage in enumerate(self.stages):
            kernel, history = stage.graph.kernel, stage.history
            shared = shared_memory(stage.graph).total / 1024
            lines.append(f"stage {number}: {kernel.name}, {kernel.threads} threads, {shared:.0f} KiB of shared memory")
            lines.append(f"  passes: {', '.join(history.names[1:]) or 'none'}")
            lines += [f"  no {name}: {reason}" for name, reason in history.skipped.items()]
        return "\n".join(lines)

    def __call__(self, /, *args: Any, sizes: Sizes | None = None, **keywords: Any) -> Any:
        signature, stages = self._signature, self._launch_list(self.graph.edits)
        given = match_arguments(signature, args, keywords, self._defaults)
        raw: dict[str, Any] = {}
        forms: dict[str, Form] = {}
        for parameter in signature.parameters:
            if not parameter.is_tensor:
                raw[parameter.name] = given[parameter.name] = checked_scalar(parameter, given[parameter.name])
            elif parameter.name in given:
                forms[parameter.name], raw[parameter.name] = describe(given[parameter.name])
        known = {**self._sizes, **(sizes or {}), **{name: raw[name] for name in self._sizing_scalars}}
        edits = (self.graph.edits, *(stage.graph.edits for stage in stages))
        calls, missing = self._prepared(tuple(forms.items()), tuple(known.items()), edits)
        like = given[next(iter(forms))] if forms else np.empty(0)
        for name, form in missing.items():
            given[name] = library_of(like).empty(like, form.shape, form.dtype)
            raw[name] = describe(given[name])[1]
            if signature.parameter(name).access is Access.ACCUMULATE:
                given[name][...] = 0
        for names, call in calls:
            call([given[name] for name in names], tuple(raw[name] for name in names))
        outputs = tuple(given[parameter.name] for parameter in signature.parameters if parameter.is_written)
        return outputs[0] if len(outputs) == 1 else outputs

    def _prepare(
        self, described: tuple[tuple[str, Form], ...], sizes: tuple[tuple[Any, int], ...], edits: object
    ) -> tuple[list[tuple[list[str], Call]], dict[str, Form]]:
        """Each launch with the names of its arguments, and the forms of the outputs to allocate."""
        signature, forms = self._signature, dict(described)
        device = common_device(forms)
        for name, form in forms.items():
            check_dtype(signature.parameter(name), form.dtype)
        values = bind_sizes(signature, {name: form.shape for name, form in forms.items()}, dict(sizes))
        absent = [p for p in signature.parameters if p.is_tensor and p.name not in forms]
        missing = {p.name: Form.dense(device, p.dtype, shape_of(p, values)) for p in absent}
        forms |= missing
        calls = []
        for stage in self.stages:
            parameters = stage.graph.kernel.parameters
            own = {parameter.name: forms[parameter.name] for parameter in parameters if parameter.is_tensor}
            calls.append(([parameter.name for parameter in parameters], stage._call(own, values, self._may_alias)))
        return calls, missing


class CompiledKernel(Plan):
    """A plan of one kernel, already compiled."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        binary = stage._built().binary
        self.binary: bytes = binary.code
        self.registers: int = binary.registers
        self.spilled_bytes: int = binary.spilled_bytes
