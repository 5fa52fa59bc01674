"""Arrays that are written, and share memory with themselves or with others."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kgraph.errors import ArgumentError
from kgraph.runtime.arrays import ArraySpec, describe


class Overlaps:
    """Refuses such arrays. One that `may_alias` can be just the one that is written."""

    def __init__(self, specs: Mapping[str, ArraySpec], written: Collection[str], may_alias: Collection[str]) -> None:
        self._specs, self._written, self._may_alias = specs, written, may_alias
        self._spans = {name: spec.span for name, spec in specs.items()}
        for name in written:
            refuse_repeats(name, specs[name])

    def check(self, addresses: Mapping[str, Any]) -> None:
        for name in self._written:
            spec, (start, end) = self._specs[name], self._spans[name]
            for other, (other_start, other_end) in self._spans.items():
                distance = addresses[other] - addresses[name]
                if other == name or not start - other_end < distance < end - other_start:
                    continue  # which settles most pairs, far sooner than the exact test
                in_place = other in self._may_alias and not distance and _same_walk(spec, self._specs[other])
                if not in_place and overlap((spec, addresses[name]), (self._specs[other], addresses[other])):
                    raise ArgumentError(f"{name} is written, and shares memory with {other}; give it its own array")


def tensors_overlap(
    tensors: Sequence[Any], addresses: Sequence[int], written: Iterable[int], may_alias: Collection[int]
) -> bool:
    """Whether `Overlaps` might refuse these tensors of PyTorch's, which go by their numbers. Most need no spec."""
    for number in written:
        if not (x := tensors[number]).is_contiguous() and _overlaps_itself(describe(x)[0]):
            return True
        for other, y in enumerate(tensors):
            distance = addresses[other] - addresses[number]
            if other == number or abs(distance) >= _reach(y if distance < 0 else x):
                continue
            in_place = other in may_alias and not distance and (x.shape, x.stride()) == (y.shape, y.stride())
            if not in_place and overlap(describe(x), describe(y)):
                return True
    return False


def _reach(tensor: Any) -> int:
    """The bytes from its first element to the end of its last. PyTorch has no negative strides."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (sum(map(operator.mul, tensor.shape, strides := tensor.stride())) - sum(strides) + 1) * tensor.itemsize


def refuse_repeats(name: str, spec: ArraySpec) -> None:
    if _overlaps_itself(spec):
        raise ArgumentError(f"{name} is written, so it cannot be a broadcast view, or overlap itself in any other way")


def _same_walk(a: ArraySpec, b: ArraySpec) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def overlap(first: tuple[ArraySpec, int], second: tuple[ArraySpec, int]) -> bool:
    """Whether two arrays, each a spec and an address, share an element. Neither is read."""

    def outline(spec: ArraySpec, address: int) -> np.ndarray:
        strides = tuple(stride * spec.dtype.bytes for stride in spec.strides)
        interface = {
            "shape": tuple(spec.shape),
            "strides": strides,
            "typestr": f"V{spec.dtype.bytes}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if 0 in first[0].shape or 0 in second[0].shape:
        return False
    try:
        return np.shares_memory(outline(*first), outline(*second), max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(spec: ArraySpec) -> bool:
    """Whether two of an array's elements are the same memory."""
    axes = sorted((abs(stride), size) for size, stride in zip(spec.shape, spec.strides, strict=True) if size != 1)
    reach = 0
    for count, (stride, size) in enumerate(axes):
        if stride <= reach and 0 not in spec.shape:
            inner = spec._replace(shape=tuple(n for _, n in axes[:count]), strides=tuple(s for s, _ in axes[:count]))
            later = spec._replace(shape=(size - 1, *inner.shape), strides=(stride, *inner.strides))
            if overlap((inner, 1), (later, 1 + stride * spec.dtype.bytes)):
                return True
        reach += stride * (size - 1)
    return False
