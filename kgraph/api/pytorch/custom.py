"""A user's kernel as an operator."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kgraph.analysis.binding import bound, match_arguments
from kgraph.api.pytorch.operator import Arguments, Operator, autocast, refuse_gradient, require_tensors
from kgraph.errors import ArgumentError
from kgraph.graph.evaluate import FUNCTIONS, evaluate
from kgraph.graph.parameters import Access
from kgraph.graph.sizes import solve
from kgraph.planning.gemm.problem import FLOAT_DTYPES
from kgraph.plans.plan import Plan
from kgraph.runtime.pytorch import is_tracked

_NUMBERS = itertools.count()
_ON_SYMBOLS = FUNCTIONS | {"min": torch.sym_min, "max": torch.sym_max}
_SIZES = "the sizes"  # no parameter can have this name


def function_for(plan: Plan, backward: Callable[..., Any] | None) -> Callable[..., Any]:
    kernel = _Kernel(plan, backward)
    gradients = kernel.gradients if backward else None
    run = Operator(_unique_name(plan, backward), kernel.run, kernel.describe, gradients, kernel.keeps_results)
    names, usage = kernel.inputs, f"{kernel.name}({', '.join(kernel.inputs)})"
    is_direct = not kernel.updated and not kernel.captured  # it copies no input, and refuses no gradient

    def call(*args: Any, sizes: Mapping[Any, int] | None = None, **keywords: Any) -> Any:
        if len(args) + len(keywords) != len(names) or (keywords and any(x not in keywords for x in names[len(args) :])):
            raise ArgumentError(f"{usage} takes just those inputs, in order or by name")
        is_plain = is_direct and not torch._C._is_any_autocast_enabled()
        if is_plain and (results := plan._repeated(args, keywords, sizes, run.apply)) is not None:
            return results[0] if len(results) == 1 else tuple(results)
        known = [(str(name), size) for name, size in sizes.items()] if sizes else None
        inputs = {**{names[number]: value for number, value in enumerate(args)}, **keywords}
        require_tensors(inputs, *kernel.tensors)
        captured = {name: torch.as_tensor(array) for name, array in kernel.captured.items()}
        refuse_gradient(kernel.name, {f"{name} requires one": is_tracked(x) for name, x in captured.items()})
        results = run({**kernel.cast(inputs), **captured, _SIZES: known})
        return results[0] if len(results) == 1 else tuple(results)

    call.__name__ = call.__qualname__ = kernel.name
    return call


def _unique_name(plan: Plan, backward: Any) -> str:
    """PyTorch caches compiled graphs on disk by their operators' names, so a name must change with its code."""
    signature, code = plan._interface.signature, getattr(backward, "__code__", None)
    constants = code and [x for x in code.co_consts if not inspect.iscode(x)]
    digest = hashlib.sha256(repr((signature.parameters, code and (code.co_code, code.co_names), constants)).encode())
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', f'user_{signature.name}')}_{digest.hexdigest()[:8]}_{next(_NUMBERS)}"


class _Kernel:
    def __init__(self, plan: Plan, backward: Any) -> None:
        self._plan, self._backward, self._signature = plan, backward, plan._interface.signature
        parameters, self.name = self._signature.parameters, self._signature.name
        self.captured = {p.name: p.capture.array for p in parameters if p.capture}
        self.inputs = [p.name for p in parameters if p.access not in (Access.OUT, Access.ACCUMULATE) and not p.capture]
        self.tensors = [name for name in self.inputs if self._signature.parameter(name).is_tensor]
        self.updated = [p.name for p in parameters if p.access is Access.INOUT]
        dtypes = {name: self._signature.parameter(name).dtype for name in self.tensors}
        self._floats = {name: getattr(torch, x.numpy.name) for name, x in dtypes.items() if x in FLOAT_DTYPES}
        self.keeps_results = backward is not None and "output" in inspect.signature(backward).parameters

    def cast(self, inputs: Arguments) -> Arguments:
        """Under torch.autocast, floats take the types that the kernel declares."""
        if torch._C._is_any_autocast_enabled():
            for name, dtype in self._floats.items():
                inputs = autocast(inputs, name, dtype=dtype)
        return inputs

    def run(self, t: Arguments) -> Sequence[Any]:
        sizes = dict(t.pop(_SIZES, ()))
        copies = {name: t[name].clone() for name in self.updated}
        results = self._plan(**t | copies, sizes=sizes)
        return results if isinstance(results, tuple) else [results]

    def describe(self, t: Arguments) -> list[Any]:
        values, parameters = dict(t.pop(_SIZES, ())), self._signature.parameters
        values |= {name: x for name, x in match_arguments(self._signature, (), t, {}).items() if not torch.is_tensor(x)}
        given = [p for p in parameters if p.is_tensor and p.name in t]
        axes = (pair for p in given for pair in zip(p.shape, t[p.name].shape, strict=False))
        solve(axes, values, partial(evaluate, functions=_ON_SYMBOLS))

        def empty(parameter: Any) -> Any:
            shape = [evaluate(bound(size, values), values, _ON_SYMBOLS) for size in parameter.shape]
            dtype, device = getattr(torch, parameter.dtype.numpy.name), t[given[0].name].device
            return torch.empty_permuted(shape, parameter.order, dtype=dtype, device=device)

        return [torch.empty_like(t[p.name]) if p.name in t else empty(p) for p in parameters if p.is_written]

    def gradients(self, t: Arguments, results: Sequence[Any], grads: Sequence[Any], wanted: set[str]) -> Arguments:
        def bundled(tensors: Sequence[Any]) -> Any:
            return tensors[0] if len(tensors) == 1 else tuple(tensors)

        output = {"output": bundled(results)} if self.keeps_results else {}
        found = self._backward(bundled(grads), *(t[name] for name in self.inputs), **output)
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(self.tensors):
            raise ArgumentError(
                f"the backward of {self.name} gave {len(found)} gradients; "
                f"it must give one, or None, for each of {', '.join(self.tensors)}"
            )
        return dict(zip(self.tensors, found, strict=True))
