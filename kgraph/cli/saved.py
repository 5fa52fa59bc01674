"""A saved graph or plan as a list of stages, and the options and reports of the commands that take one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kgraph.analysis.report import Analysis, size_names
from kgraph.api.graphs import pipeline_for, plan
from kgraph.errors import ArgumentError, FormatError
from kgraph.graph import ops
from kgraph.graph.kernel import KernelGraph
from kgraph.io import load
from kgraph.io.document import within
from kgraph.passes import Pipeline, RewriteError
from kgraph.passes.checking import check_pipeline
from kgraph.planning.plan import Plan
from kgraph.planning.stage import Stage
from kgraph.sim.examples import example_arguments, example_sizes
from kgraph.sim.findings import CheckError
from kgraph.sim.orders import run_in_orders
from kgraph.targets import get_target, target_of


class Saved:
    def __init__(self, file: Path, pipeline_file: Path | None, only: int | None, target: str | None = None) -> None:
        loaded, pipeline = load(file), load(pipeline_file) if pipeline_file else None
        if not isinstance(loaded, KernelGraph | Plan):
            hint = "; give a graph or a plan, and this file as --pipeline" * isinstance(loaded, Pipeline)
            raise ArgumentError(f"{file} holds neither a graph nor a plan{hint}")
        if pipeline_file and not isinstance(pipeline, Pipeline):
            raise ArgumentError(f"{pipeline_file} does not hold a pipeline")
        self.is_rewritten = isinstance(loaded, KernelGraph) or bool(pipeline_file)
        self.sizes: dict[str, int] = {}
        self.defaults: Mapping[str, Any] = {}
        self._whole = loaded if isinstance(loaded, Plan) else None
        self._is_part = only is not None
        with within(file):
            if isinstance(loaded, KernelGraph) and pipeline:  # which lowers it, below
                self.stages = [Stage(lambda: loaded, pipeline, parameters=loaded.kernel.parameters)]
            elif isinstance(loaded, KernelGraph):
                self.stages = plan(loaded, target).stages
            else:
                self.stages, self.defaults = [launch.stage for launch in loaded._launches()], loaded._defaults
                self.sizes = {name: size for name, size in loaded._interface.sizes.items() if isinstance(size, int)}
            if only is not None and only not in range(len(self.stages)):
                raise ArgumentError(f"there is no stage {only}; it has {len(self.stages)}, counting from 0")
            self.stages = self.stages if only is None else [self.stages[only]]
            for stage in self.stages:
                if pipeline:
                    stage.pipeline = pipeline_for(target, None, pipeline) if target else pipeline
                stage.graph.validate()
                if target and (own := target_of(stage.graph).name) != get_target(target).name:
                    raise ArgumentError(f"it is already lowered for {own}; plan it again, for {target}")

    @cached_property
    def plan(self) -> Plan:
        """The whole plan, or else the one stage as a plan, at the sizes that it had."""
        if self._whole and not self._is_part:
            return self._whole
        (stage,), sizes = self.stages, self._whole._interface.sizes if self._whole else {}
        signature = ops.Kernel(stage.graph.kernel.name, stage.parameters)
        return Plan(signature, [ops.Launch(stage)], sizes=sizes, defaults=self.defaults)

    def symbols(self) -> set[str]:
        return {name for stage in self.stages for name in size_names(stage.graph)}


def _pairs(options: Iterable[str], flag: str, known: Collection[str]) -> Iterator[tuple[str, str]]:
    for option in options:
        name, _, value = (part.strip() for part in option.partition("="))
        if name not in known or not value:
            raise ArgumentError(f"{flag} {option}: expected NAME=VALUE, with one of {', '.join(sorted(known))}")
        yield name, value


def _number(kind: type, name: str, text: str) -> Any:
    try:
        return kind(text)
    except ValueError:
        raise ArgumentError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {text!r}") from None


def read_sizes(options: Iterable[str], known: Collection[str]) -> dict[str, int]:
    return {name: _number(int, name, text) for name, text in _pairs(options, "--size", known)}


def read_inputs(options: Iterable[str], stages: Sequence[Stage]) -> dict[str, Any]:
    parameters = {p.name: p for stage in stages for p in stage.graph.kernel.parameters}
    given = {}
    for name, text in _pairs(options, "--input", parameters):
        dtype = parameters[name].dtype
        if not parameters[name].is_tensor:
            given[name] = _number(int if dtype.kind == "int" else float, name, text)
            continue
        try:
            array = np.lib.format.open_memmap(text, "r")  # this refuses pickles, and reads nothing yet
        except (OSError, ValueError, EOFError) as error:
            raise FormatError(f"cannot read {text} as a .npy file of numbers: {error}") from None
        if array.dtype.kind not in ("iub" if dtype.kind == "int" else "iubf"):
            raise FormatError(f"{text} holds {array.dtype}, but {name} is {dtype}")
        given[name] = np.asarray(array).astype(dtype.numpy)
    return given


@dataclass(frozen=True)
class Verdict:
    kernel: str
    sizes: dict[str, int]
    passes: list[str]  # those after which it was checked
    faults: list[str]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        clean = "no race, deadlock or bad access"
        clean += f", and the same result after each of {len(self.passes)} passes" * bool(self.passes)
        return "\n  ".join([f"{self.kernel}, at {sizes}:", *(self.faults or [clean])])


def check_stage(
    saved: Saved, stage: Stage, inputs: Mapping[str, Any], sizes: Mapping[str, int], orders: int
) -> Verdict:
    first = stage.history[0] if saved.is_rewritten else stage.graph
    names = {parameter.name for parameter in first.kernel.parameters}
    given = {name: value for name, value in {**saved.defaults, **inputs}.items() if name in names}
    arguments, values = example_arguments(first, given, sizes, example_sizes([first, stage.graph], saved.sizes))
    passes: list[str] = []
    if first.kernel.level == "thread":
        faults = list(map(str, run_in_orders(first, arguments, values, orders)[1]))
    else:
        try:
            history = check_pipeline(stage._steps(stage.pipeline), first, (), arguments, values, orders)
            passes, faults = history.names[1:], []
        except (RewriteError, CheckError) as error:
            faults = [str(error)]
    return Verdict(first.kernel.name, {n: v for n, v in values.items() if n not in names}, passes, faults)


def analysis_record(analysis: Analysis) -> dict[str, Any]:
    def amounts(costs: Any, show: type) -> dict[str, Any]:
        flops: dict[str, Any] = {name: show(getattr(costs, name)) for name in ("flops", "matrix_flops", "vector_flops")}
        return flops | {name: {k: show(x) for k, x in getattr(costs, name).items()} for name in ("bytes", "intensity")}

    record: dict[str, Any] = asdict(analysis) | {"formulas": amounts(analysis.formulas, str)}
    record["totals"] = analysis.totals and amounts(analysis.totals, float)
    for row, access in zip(record["accesses"], analysis.accesses, strict=True):
        row |= {"bank_conflicts": access.bank_conflicts, "efficiency": access.efficiency}
    return record
