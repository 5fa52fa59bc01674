"""What a logic file's solutions compute, and on which hardware."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from kgraph.planning.gemm.problem import Mode
from kgraph.planning.predicates import And, Predicate
from kgraph.planning.selection import predicates
from kgraph.planning.selection.predicates import Field
from kgraph.planning.selection.query import variant_name

_COMMON_TYPES = ("f32", "f64", "complex64", "complex128", "f16", "i8x4", "i32", "bf16", "i8")
_EIGHT_BIT_TYPES = ("f8", "bf8", "f8/bf8", "bf8/f8")  # a pair gives the types of A and of B
TENSILE_TYPES = (*_COMMON_TYPES, "xf32", *_EIGHT_BIT_TYPES)
# Lite has the 8-bit types in two encodings. A Gemm's "f8" is whichever the GPU's files use.
LITE_TYPES = (*_COMMON_TYPES, "i64", "xf32", *_EIGHT_BIT_TYPES, *_EIGHT_BIT_TYPES, "f6", "bf6", "f4", "e8", "e5m3")
_BITS = {"complex128": 128, "complex64": 64, "f64": 64, "i64": 64, "f32": 32, "xf32": 32, "i32": 32, "i8x4": 32}
_BITS |= {"f16": 16, "bf16": 16, "f6": 6, "bf6": 6, "f4": 4}

METRICS = {
    "DeviceEfficiency": predicates.Always(),
    "CUEfficiency": predicates.CUEfficiency(),
    "ExperimentalGrid": Field(Mode.EXPERIMENTAL_GRID.value, "==", True),
    "ExperimentalDTree": Field(Mode.EXPERIMENTAL_DTREE.value, "==", True),
}
# For each capability, the field of a problem that asks for it, and the value that does not.
CAPABILITIES: dict[str, tuple[str, bool | int | str]] = {
    "UseBeta": ("beta", 0),
    "UseBias": ("bias", False),
    "Activation": ("activation", "none"),
    "UseScaleAB": ("scale_ab", False),
    "UseScaleCD": ("scale_cd", False),
    "UseScaleAlphaVec": ("scale_alpha_vector", False),
}


def bits(type_name: str) -> int:
    return _BITS.get(type_name, 8)


@dataclass(frozen=True)
class ProblemType:
    is_lite: bool
    processor: str | None  # None is any, and so for the next two
    cu_count: int | None
    is_apu: bool | None
    operation: str
    trans_a: bool
    trans_b: bool
    a_type: str
    b_type: str
    out_type: str
    compute_type: str
    high_precision_accumulate: bool
    modes: tuple[str, ...]
    capabilities: tuple[str, ...]

    def __post_init__(self) -> None:
        vars(self).update(modes=tuple(self.modes), capabilities=tuple(self.capabilities))  # JSON makes lists of them

    @cached_property
    def hardware(self) -> Predicate:
        stated = {"processor": self.processor, "cu_count": self.cu_count, "is_apu": self.is_apu}
        return And(tuple(Field(name, "==", value) for name, value in stated.items() if value is not None))

    @property
    def hardware_order(self) -> tuple[bool, int, int]:
        """The most particular hardware comes first."""
        return self.processor is None, {True: 0, False: 1, None: 2}[self.is_apu], -(self.cu_count or 0)

    @cached_property
    def types(self) -> Predicate:
        values = {name: getattr(self, name) for name in ("a_type", "b_type", "out_type", "high_precision_accumulate")}
        values["variant"] = variant_name(self.modes)
        return And(tuple(Field(name, "==", value) for name, value in values.items()))

    @cached_property
    def features(self) -> Predicate:
        """The problem asks for nothing that the file lacks."""
        lacking = [key for key in CAPABILITIES if key not in self.capabilities]
        tests = [Field(CAPABILITIES[key][0], "==", CAPABILITIES[key][1], key) for key in lacking]
        return And((*tests, Field("residual", "==", False)))
