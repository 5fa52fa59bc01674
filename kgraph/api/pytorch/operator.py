"""A function of named arguments as a custom operator, which autograd and torch.compile take as one step.

An operator's schema is fixed, so its arguments travel as lists of tensors, ints and floats, with a text that says
where each belongs. Ints that are symbolic stay so. A plain eager call goes round the dispatcher.
"""

from __future__ import annotations

import ast
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from kgraph.api.pytorch import batching
from kgraph.errors import ArgumentError
from kgraph.runtime.arrays import ArraySpec
from kgraph.runtime.pytorch import is_compiling, is_traced, no_tangents, refuse_tangents
from kgraph.runtime.repeats import Prepare, repeated
from kgraph.settings import plain

Arguments = dict[str, Any]
Run = Callable[[Arguments], Sequence[Any]]
Gradients = Callable[[Arguments, Sequence[Any], Sequence[Any], set[str]], Mapping[str, Any]]
_SCHEMA = "Tensor[] tensors, SymInt[] ints, float[] floats, str layout"
_SETTINGS, _PLAIN = frozenset((bool, int, float, str)), (torch.Tensor, torch.nn.Parameter)
_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)
_functorch = torch._C._functorch
OPERATORS: dict[str, Operator] = {}


class _Form:
    """A call less its tensors, which autograd must be given apart. It may have been prepared, as a `repeat`.

    `shortcut` takes the saved tensors and the results' gradients, and gives each tensor's gradient or else nothing.
    """

    def __init__(self, arguments: Arguments, names: Sequence[str], repeat: Any = None, shortcut: Any = None) -> None:
        self.names, self._settings = names, arguments | dict.fromkeys(names)
        self.repeat, self.shortcut = repeat, shortcut

    def filled(self, tensors: Sequence[Any]) -> Arguments:
        """The results may follow the arguments."""
        arguments = self._settings.copy()
        for number, name in enumerate(self.names):
            arguments[name] = tensors[number]
        return arguments


class Operator:
    """`run` gives the results, and `describe` empty tensors like them, from arguments that may be fake.

    `gradients` takes the arguments, the results (if it `keeps_results`), their gradients and the names that want one.
    The gradient of a result that was not used is zeros, or None unless it `materializes` them.
    `batched` does all of torch.vmap's calls as one, where it can. `repeated` is a quicker `run`, or gives nothing.
    """

    def __init__(
        self,
        name: str,
        run: Run,
        describe: Run,
        gradients: Gradients | None = None,
        keeps_results: bool = False,
        materializes: bool = True,
        batched: batching.Rule | None = None,
        repeated: Run | None = None,
    ) -> None:
        self._name, self._run, self._describe, self._gradients, self._batched = name, run, describe, gradients, batched
        self._keeps_results, self._materializes = keeps_results, materializes
        self._repeated = repeated or (lambda arguments: ())
        self._call, self._eager, self._transformable = self._registered(), *self._functions()
        # Function.apply spends microseconds looking for torch.func, which a repeat has ruled out.
        self._apply: Any = super(torch.autograd.Function, self._eager).apply  # type: ignore[misc]
        OPERATORS[name] = self

    def __call__(self, arguments: Arguments) -> Sequence[Any]:
        refuse_tangents(arguments)  # which the dispatcher would drop
        if is_compiling():
            if not torch._C._are_functorch_transforms_active():
                return self._call(*_packed(arguments))
            from kgraph.api.pytorch.opaque import call_operator

            return call_operator(self._name, *_packed(arguments))
        if results := self._repeated(arguments):
            return results
        t, names, tensors = _sorted_out(arguments)
        if torch._C._are_functorch_transforms_active() and any(map(_is_transformed, tensors)):
            return self._transformable.apply(_Form(t, names), *tensors)
        if _needs_dispatcher(tensors):
            return self._call(*_packed(t))
        has_gradient = False
        for number, x in enumerate(tensors):
            has_gradient = has_gradient or x.requires_grad
            if x.is_neg():
                t[names[number]] = tensors[number] = x.resolve_neg()
        return (
            self._eager.apply(_Form(t, names), *tensors) if has_gradient and torch.is_grad_enabled() else self._run(t)
        )

    def tracked(self, prepare: Prepare, specs: dict[str, ArraySpec], settings: Arguments, shortcut: Any = None) -> Any:
        """What `prepare` gives, as one step for autograd."""
        form = _Form(settings, list(specs), prepare(specs, settings), shortcut)
        return form.repeat and (lambda tensors, _: self._apply(form, *tensors))

    def apply(self, repeat: Any, arguments: Arguments, tensors: Sequence[str]) -> Any:
        """A repeat, as one step for autograd."""
        return self._apply(_Form(arguments, tensors, repeat), *map(arguments.get, tensors))

    def _keep(self, ctx: Any, form: _Form, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.form = form
        ctx.save_for_backward(*tensors, *(results if self._keeps_results else ()))
        ctx.set_materialize_grads(self._materializes)

    def _backward(self, form: _Form, saved: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        if self._gradients is None:
            raise ArgumentError(f"{self._name} has no gradient; for a kernel of your own, give kg.torch_op a backward")
        wanted = set(itertools.compress(form.names, needed))
        found = self._gradients(form.filled(saved), saved[len(form.names) :], grads, wanted)
        return [found.get(name) if name in wanted else None for name in form.names]

    def _described(self, arguments: Arguments) -> Sequence[Any]:
        try:
            return self._describe(arguments)
        except (IndexError, TypeError) as error:  # `run` would have said more, but it needs real tensors
            raise ArgumentError(f"{self._name} cannot take arguments of these shapes and types: {error}") from None

    def _mapped(self, size: int, t: Arguments, names: Sequence[str], axes: Sequence[int | None]) -> list[Any]:
        """The results under torch.vmap, with its axis first."""
        mapped = {name: t[name].movedim(axis, 0) for name, axis in zip(names, axes, strict=True) if axis is not None}
        results = self._batched(self, t | mapped, mapped.keys(), size) if self._batched and size else None
        if results is not None:
            return results
        if not size:
            examples = self._described(t | {name: x.new_empty(x.shape[1:]) for name, x in mapped.items()})
            return [x.new_empty((0, *x.shape)) for x in examples]
        each = [self(t | {name: x[number] for name, x in mapped.items()}) for number in range(size)]
        return [torch.stack(results) for results in zip(*each, strict=True)]

    def _functions(self) -> tuple[Any, Any]:
        """For autograd, and for torch.func. The second kind costs the host much more."""

        class Eager(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, form: _Form, *tensors: Any) -> Any:
                if form.repeat:
                    results = tuple(form.repeat(list(tensors), [x.data_ptr() for x in tensors]))
                else:
                    results = tuple(self._repeated(t := form.filled(tensors)) or self._run(t))
                self._keep(ctx, form, tensors, results)
                return results

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                form, saved = ctx.form, ctx.saved_tensors
                found = form.shortcut and form.shortcut(saved, grads)
                return None, *(found or self._backward(form, saved, grads, ctx.needs_input_grad[1:]))

        class Transformable(torch.autograd.Function):
            @staticmethod
            def forward(form: _Form, *tensors: Any) -> Any:
                return tuple(self(form.filled(tensors)))

            @staticmethod
            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                self._keep(ctx, inputs[0], inputs[1:], output)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                saved = [_functorch.unwrap_if_dead(x) for x in ctx.saved_tensors]  # torch.func.vjp has returned
                return None, *self._backward(ctx.form, saved, grads, ctx.needs_input_grad[1:])

            @staticmethod
            def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
                raise no_tangents(next(x for x, y in zip(ctx.form.names, tangents, strict=True) if y is not None))

            @staticmethod
            def vmap(info: Any, axes: Any, form: _Form, *tensors: Any) -> Any:
                results = tuple(self._mapped(info.batch_size, form.filled(tensors), form.names, axes[1:]))
                return results, (0,) * len(results)

        return Eager, Transformable

    def _registered(self) -> Any:
        def checked(arguments: Arguments) -> Sequence[Any]:
            refuse_tangents(arguments)  # a traced graph may be given what its trace never saw
            return self._run(arguments)

        def keep(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.others = _nones(inputs[1]), _nones(inputs[2]), None
            self._keep(ctx, _Form(_unpacked(*inputs), _tensor_names(inputs[-1])), inputs[0], output)

        def backward(ctx: Any, grads: Sequence[Any]) -> Any:
            return self._backward(ctx.form, ctx.saved_tensors, grads, ctx.needs_input_grad[0]), *ctx.others

        def vmap(info: Any, axes: Any, *packed: Any) -> Any:
            results = self._mapped(info.batch_size, _unpacked(*packed), _tensor_names(packed[-1]), axes[0])
            return results, [0] * len(results)

        definition = torch.library.custom_op(
            f"kgraph::{self._name}", _flat(checked), mutates_args=(), schema=f"({_SCHEMA}) -> Tensor[]"
        )
        definition.register_fake(_flat(self._described))
        definition.register_autograd(backward, setup_context=keep)
        definition.register_vmap(vmap)
        return getattr(torch.ops.kgraph, self._name).default


def repeating(prepare: Prepare) -> Run:
    """An operator writes to no argument, so this does not take a call with `out`."""
    return lambda t: repeated(prepare, tuple(t), t.values(), None, True) if t.get("out") is None else ()


def call_packed(name: str, *packed: Any) -> list[Any]:
    return list(OPERATORS[name](_unpacked(*packed)))


class InPlaceOperator:
    """It changes the tensors that are `written`, and gives nothing."""

    def __init__(self, name: str, run: Callable[[Arguments], None], written: Sequence[str]) -> None:
        def flat(changed: Any, *rest: Any) -> None:
            run(dict(zip(written, changed, strict=False)) | _unpacked(*rest))

        schema = f"(Tensor(a!)[] changed, {_SCHEMA}) -> ()"
        definition = torch.library.custom_op(f"kgraph::{name}", flat, mutates_args=("changed",), schema=schema)
        definition.register_fake(lambda *arguments: None)
        self._call, self._written, self._run = getattr(torch.ops.kgraph, name).default, written, run

    def __call__(self, arguments: Arguments) -> None:
        tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
        if not is_compiling() and any(map(_functorch.is_batchedtensor, tensors)):
            raise ArgumentError("torch.vmap cannot transform a call that writes in place; use its batch axis")
        refuse_tangents(arguments)
        if not _needs_dispatcher(tensors):
            self._run(arguments)
            return
        changed = [arguments[name] for name in self._written if arguments[name] is not None]
        require_tensors(arguments, *self._written[: len(changed)])
        self._call(changed, *_packed({name: x for name, x in arguments.items() if name not in self._written}))


def _sorted_out(arguments: Arguments) -> tuple[Arguments, list[str], list[Any]]:
    """The arguments as the dispatcher would hand them on; and the tensors among them, after their names."""
    t, names, tensors = {}, [], []
    for name, x in arguments.items():
        if x is None:
            continue
        if type(x) in _SETTINGS:
            t[name] = x
        elif isinstance(x, torch.Tensor):
            t[name] = x
            names.append(name)
            tensors.append(x)
        else:
            t |= _unpacked(*_packed({name: x}))
    return t, names, tensors


def _is_transformed(tensor: Any) -> bool:
    return _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether anything but autograd may be watching. The dispatcher costs the host more than the kernels' launches."""
    if is_traced():
        return True
    for x in tensors:
        if type(x) not in _PLAIN or x.is_meta:
            return True
    return torch.overrides.has_torch_function(tensors)


def _flat(function: Run) -> Callable[..., list[Any]]:
    return lambda tensors, ints, floats, layout: list(function(_unpacked(tensors, ints, floats, layout)))


def _nones(values: Sequence[Any]) -> Any:
    """PyTorch takes an empty list for one of tensors."""
    return None if values else []


def _packed(arguments: Arguments) -> tuple[list[Any], list[int], list[float], str]:
    lists: tuple[list[Any], list[int], list[float]] = [], [], []
    places = [f"{name!r}:{_place(name, x, *lists)}," for name, x in arguments.items() if x is not None]
    return *lists, "{" + "".join(places) + "}"


def _place(name: str, value: Any, tensors: list[Any], ints: list[int], floats: list[float]) -> str:
    """A literal: the value itself, or bytes that name the list it was put in."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "b'tensor'"
    if isinstance(value, str):
        return repr(str(value))
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, (int, torch.SymInt, numbers.Integral)):
        number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
        if not -(2**63) <= number < 2**63:  # a seed may be
            return hex(number)
        ints.append(number)
        return "b'int'"
    if isinstance(value, (float, numbers.Real)):
        floats.append(float(value))
        return "b'float'"
    if isinstance(value, (np.bool_, np.ndarray)) and not is_compiling() and value.ndim < 2:
        return _place(name, value.tolist(), tensors, ints, floats)
    if isinstance(value, (tuple, list)) and not any(isinstance(item, torch.Tensor) for item in value):
        value = value if is_compiling() else plain(name, value)
        return "(" + "".join([_place(name, item, tensors, ints, floats) + "," for item in value]) + ")"
    raise ArgumentError(f"beside PyTorch's tensors, {name} must be a tensor or a setting, not {type(value).__name__}")


_parsed = lru_cache(256)(ast.literal_eval)


def _tensor_names(layout: str) -> list[str]:
    return [name for name, place in _parsed(layout).items() if place == b"tensor"]


def _unpacked(tensors: Sequence[Any], ints: Sequence[int], floats: Sequence[float], layout: str) -> Arguments:
    sources = {b"tensor": iter(tensors), b"int": iter(ints), b"float": iter(floats)}
    return {name: _value(place, sources) for name, place in _parsed(layout).items()}


def _value(place: Any, sources: Mapping[bytes, Iterator[Any]]) -> Any:
    if isinstance(place, tuple):
        return tuple(_value(item, sources) for item in place)
    return next(sources[place]) if isinstance(place, bytes) else place


def require_tensors(arguments: Arguments, *names: str) -> None:
    """Those of the names that are there."""
    for name in names:
        if name in arguments and not isinstance(arguments[name], torch.Tensor):
            raise ArgumentError(
                f"beside PyTorch's tensors, {name} must be a tensor, not {type(arguments[name]).__name__}"
            )


def autocast(arguments: Arguments, *names: str, dtype: Any = None) -> Arguments:
    """Where torch.autocast is on, these tensors take `dtype`, or else its own. The first says whether they all do.

    As for PyTorch's operators, a call with `out` is left alone.
    """
    if not torch._C._is_any_autocast_enabled() or (dtype is None and arguments.get("out") is not None):
        return arguments
    first = arguments[names[0]]
    if first.is_meta or first.dtype not in _AUTOCAST or not torch.is_autocast_enabled(first.device.type):
        return arguments
    cast, dtype = dict(arguments), dtype or torch.get_autocast_dtype(first.device.type)
    for name in names:
        if isinstance(x := arguments.get(name), torch.Tensor) and x.dtype in _AUTOCAST:
            cast[name] = x.to(dtype)
    return cast


def refuse_gradient(operation: str, obstacles: Mapping[str, Any]) -> None:
    for obstacle, present in obstacles.items():
        if present:
            raise ArgumentError(
                f"{operation} has no gradient where {obstacle}; detach the inputs, or use torch.no_grad()"
            )


def with_own_out(arguments: Arguments) -> Arguments:
    """An operator with a gradient may write to no argument, so it fills a copy of `out`."""
    return arguments | {"out": arguments["out"].clone()} if "out" in arguments else arguments


def delivered(result: Any, out: Any) -> Any:
    return result if out is None else out.copy_(result)
