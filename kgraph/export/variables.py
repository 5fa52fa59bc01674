"""The variables of a C++ launcher, in which a plan's binding is printed.

Python reads sizes and strides from arrays. C++ has only pointers, so it takes the sizes, and chooses the strides.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from kgraph.analysis.guards import Guard, assumed_of, measures, named_strides, size_guard
from kgraph.codegen.source import Source
from kgraph.errors import ArgumentError, GraphError
from kgraph.graph.expr import FALSE, INT32_MAX, ONE, TRUE, Expr, all_of, as_expr, ceil_div, symbol
from kgraph.graph.indexing import stride_symbols
from kgraph.graph.parameters import MAX_STRIDE, MULTIPROCESSORS, WIDEST_ACCESS, Parameter
from kgraph.plans.binding import BoundLaunch
from kgraph.plans.plan import Plan
from kgraph.runtime.device import grid_limits

# What the body of a launcher names, besides its arguments.
_RESERVED = """
launch workspace workspace_bytes stream Strides strides refusal refuse error enqueue clear count_multiprocessors
cudaFuncSetAttribute encode CUtensorMap i64 min max floor_div floor_mod multiprocessors
cudaError_t cudaSuccess cudaStream_t hipError_t hipSuccess hipStream_t
"""


class TensorVariables(NamedTuple):
    parameter: Parameter
    shape: list[Expr]
    strides: list[Expr]
    alignment: int  # of its address, in bytes
    bytes: Expr  # where the strides are the tightest
    is_empty: Expr


class Stride(NamedTuple):
    """One that a caller may set."""

    length: Expr
    default: Expr


class Variables:
    """Each leaf of its expressions is a C++ variable, under that variable's name.

    `fixed` gives the plan's symbols other values than the plan does.
    """

    def __init__(self, plan: Plan, fixed: Mapping[str, int] | None = None) -> None:
        self.plan, self.binding, self.source = plan, plan._binding, Source(_RESERVED.split())
        binding, self.parameters = self.binding, plan._interface.signature.parameters
        self.names = {name: self.source.identifier(name) for name in binding.declared}
        self.sizes: dict[str, Expr] = {}  # the launcher's arguments, for the symbols that the plan leaves open
        self.strides: dict[str, Stride] = {}
        self.requirements: dict[Expr, str] = {}  # in the order in which they can be tested
        self._formulas = {**binding.formulas, **(fixed or {})}
        self._values = {} if fixed and MULTIPROCESSORS in fixed else {MULTIPROCESSORS: _variable(MULTIPROCESSORS)}
        self._arrays = defaultdict[BoundLaunch, dict[str, Any]](dict)  # a launch's symbols for strides and lengths
        for scalar in (p for p in self.parameters if not p.is_tensor):
            self._values[scalar.name] = symbol(self.names[scalar.name], scalar.dtype.kind, -INT32_MAX - 1, INT32_MAX)
        shapes = {name: list(map(self.value, shape)) for name, shape in binding.shapes.items()}
        for guard in binding.guards:
            self._guard(guard, self.value)
        self.tensors = {name: self._tensor(binding.declared[name], shape) for name, shape in shapes.items()}
        self.offsets = {name: self.value(offset) for name, offset in binding.offsets.items()}
        self.workspace_bytes = self.value(binding.workspace_bytes)
        self.grids = {launch: self._grid(number, launch) for number, launch in enumerate(binding.launches)}
        for launch in binding.launches:
            _, parameters, sizes = launch.stage._built().arguments
            for size in (*sizes, *(symbol(p.name) for p in parameters if not p.is_tensor)):
                self.of(launch, size)
        self._require_addresses()

    def value(self, size: Any) -> Expr:
        """An expression in the plan's symbols, in terms of the launcher's variables."""
        expr = as_expr(size)
        if any(leaf.op != "symbol" for leaf in expr.leaves):
            raise GraphError(f"{expr} is needed for a launch, but has no value until a kernel runs")
        for name in sorted({leaf.data for leaf in expr.leaves} - self._values.keys()):
            formula = as_expr(self._formulas.get(name, symbol(name)))
            own = sorted(leaf.data for leaf in formula.leaves)
            value = self._values[name] = formula.substitute({each: self._size(each) for each in own})
            if formula.op != "symbol":
                self._guard(size_guard(value))
        return self._with_divisors_checked(expr.substitute(self._values))

    def of(self, launch: BoundLaunch, size: Any) -> Expr:
        """The same, for an expression in the symbols of a launch's stage."""
        expr, arrays = as_expr(size), self._arrays[launch]
        others = sorted((leaf for leaf in expr.leaves if leaf.data not in arrays), key=str)
        values = {leaf.data: self.value(launch.value(leaf)) for leaf in others}
        return self._with_divisors_checked(expr.substitute(arrays | values))

    def symbols(self) -> dict[str, Expr]:
        """The plan's sizes."""
        return {name: x for name, x in self._values.items() if name not in self.names}

    def tight(self, value: Expr) -> Expr:
        """`value` where the caller sets no stride."""
        for name, stride in reversed(self.strides.items()):
            value = value.substitute({name: stride.default})
        return value

    def _size(self, name: str) -> Expr:
        if name not in self.sizes:
            self.sizes[name] = _variable(self.source.identifier(name))
            self._guard(size_guard(symbol(self.sizes[name].data)))
        return self.sizes[name]

    def _guard(self, guard: Guard, value: Callable[[Expr], Expr] = as_expr) -> None:
        self._require(value(guard.condition), f"{value(guard.subject)} {guard.claim}")

    def _require(self, condition: Expr, text: str) -> None:
        if condition is FALSE:
            raise ArgumentError(f"no call of this plan can meet its kernels' assumption that {text}")
        if condition is not TRUE:  # the text goes into a comment and a string, and may hold users' names
            self.requirements.setdefault(condition, re.sub(r"[^\w +*/%,:=()\[\]-]", "_", text, flags=re.ASCII))

    def _with_divisors_checked(self, value: Expr) -> Expr:
        for node in value.nodes():
            if node.op in ("floordiv", "mod"):
                self._require(~node.args[1].equals(0), f"{node.args[1]} is not 0")
        return value

    def _tensor(self, declared: Parameter, shape: list[Expr]) -> TensorVariables:
        """It lies as the most demanding of its kernels wants, and the others must agree."""
        views = [(x, x.stage.graph.kernel.parameter(name)) for x, name in self.binding.uses(declared.name)]
        views.sort(key=lambda view: (view[1].storage.contiguous_axis is None, -view[1].storage.alignment))
        strides, span = self._strides(declared, shape, *(views[0] if views else (None, declared)))
        for launch, view in views:
            named = named_strides(view, stride_symbols(launch.stage.graph.kernel), strides)
            self._arrays[launch] = named | measures(view, shape, strides) | self._arrays[launch]
            for guards in assumed_of(view):
                for guard in guards:
                    self._guard(guard, partial(self.of, launch))
        storages, item = [view.storage for _, view in views], declared.dtype.bytes
        alignment = max([item, *(storage.alignment for storage in storages)])
        is_empty = FALSE if any(storage.nonempty for storage in storages) else ~all_of(size > 0 for size in shape)
        for size, stride in zip(shape, strides, strict=True):
            if stride.op == "symbol" and stride.data in self.strides:
                apart = (stride > 0) | (size <= 1) | is_empty if declared.is_written else TRUE
                self._require(
                    apart & (stride <= MAX_STRIDE), f"{stride} is from {int(apart is not TRUE)} to {MAX_STRIDE}"
                )
        return TensorVariables(declared, shape, strides, alignment, span * item, is_empty)

    def _strides(
        self, declared: Parameter, shape: list[Expr], launch: BoundLaunch | None, view: Parameter
    ) -> tuple[list[Expr], Expr]:
        """The strides, and the elements that they span. Those that are free are the tightest that the kernel allows."""
        storage, is_given = view.storage, declared in self.parameters
        step = max(1, storage.alignment // view.dtype.bytes) if is_given else 1  # a buffer has no gaps
        settable = is_given and declared.name not in self.binding.steps  # a Fill needs it in one piece
        known = self._arrays[launch] if launch else {}
        free = stride_symbols(launch.stage.graph.kernel) if launch else set()
        strides, span, is_ragged = [ONE] * len(shape), ONE, True
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != storage.contiguous_axis, -axis)):
            wanted, contiguous = as_expr(view.strides[axis]), axis == storage.contiguous_axis
            if launch and (wanted.op != "symbol" or wanted.data not in free - known.keys()):
                strides[axis] = self.of(launch, wanted)
            else:
                strides[axis] = ceil_div(span, step) * step if is_ragged and not contiguous else span
                if settable and not contiguous:
                    own = launch and view.name == declared.name
                    name = self.source.identifier(wanted.data if own else f"{declared.name}_stride{axis}")
                    self.strides[name], strides[axis] = Stride(shape[axis], strides[axis]), _variable(name)
                known[wanted.data] = strides[axis]
            if shape[axis] is not ONE:
                span, is_ragged = strides[axis] * shape[axis], contiguous and storage.run % step > 0
        return strides, span

    def _grid(self, number: int, launch: BoundLaunch) -> list[Expr]:
        built = launch.stage._built()
        grid = [self.of(launch, size) for size in built.grid]
        limits = list(grid_limits(built.target.language, built.graph.kernel.threads or 1))
        fits = all_of(size <= limit for size, limit in zip(grid, limits, strict=False))
        self._require(fits, f"the grid of stage {number} is {limits} at most")
        return grid

    def _require_addresses(self) -> None:
        given = {p.name: self.tensors[p.name] for p in self.parameters if p.is_tensor}
        places = {self.names[name]: (tensor.alignment, tensor.is_empty) for name, tensor in given.items()}
        for name, (alignment, is_empty) in (places | {"workspace": (WIDEST_ACCESS, self.workspace_bytes < 1)}).items():
            address = _address(name)
            usable = ~address.equals(0) & (address % alignment).equals(0)
            self._require(is_empty | usable, f"{name} is not null, and is aligned to {alignment} bytes")
        for name, tensor in given.items():
            others = [other for other in given if other != name and other not in self.plan._interface.may_alias]
            apart = all_of(~_address(self.names[name]).equals(_address(self.names[other])) for other in others)
            if tensor.parameter.is_written:
                self._require(tensor.is_empty | apart, f"{self.names[name]} has memory of its own")


def _variable(name: str) -> Expr:
    """Its open range makes all arithmetic on it 64 bits wide."""
    return symbol(name, lo=0, hi=math.inf)


def _address(pointer: str) -> Expr:
    return symbol(f"(i64){pointer}")
