"""The rocblas-bench and hipblaslt-bench command lines that the two libraries log."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kgraph.dtypes import DType, as_dtype
from kgraph.errors import ArgumentError, KGraphError
from kgraph.planning.gemm.problem import Gemm, Mode
from kgraph.planning.logs import Command, joined_lines

_COMMAND = re.compile(r"(rocblas|hipblaslt)-bench(?:\.exe)?[\"']?\s+(-[^#|<>;&]*)", re.IGNORECASE)
_FLAG = re.compile(r"--?[A-Za-z]\w*")
_SYNONYMS = {"--transposeA": "--transA", "--transposeB": "--transB", "--function": "-f", "--precision": "-r"}
_SYNONYMS |= {"--sizem": "-m", "--sizen": "-n", "--sizek": "-k", "--batch": "--batch_count"}
_SYNONYMS |= {"--user_allocated_workspace": "--workspace"}
_IRRELEVANT = re.compile(
    r"-[ijv]|--(stride_\w|any_stride|(cold_)?iters|algo(_method)?|api_method|solution_index|requested_solution|lde|"
    r"(alpha|beta)i|(scale|bias|aux)_type|bias_source|activation_arg\d|rotating|flush|verify|device|initialization|"
    r"print_kernel_info|use_gpu_timer|atomics_allowed|outofplace)"
)
_TYPE_LETTERS = {"h": "f16", "s": "f32", "d": "f64"}
_GEMM_FUNCTION = re.compile(r"(gemm(_strided_batched|_batched)?(_ex3?)?|matmul)")
_SWITCHES = {"--c_equal_d": Mode.C_EQUALS_D, "--grouped_gemm": Mode.GROUPED, "--gradient": Mode.GRADIENT}
_SWITCHES |= {"--use_e": Mode.AUXILIARY_OUTPUT, "--scaleAlpha_vector": Mode.SCALE_ALPHA_VECTOR}
_SWITCHES |= {
    "--scaleA": Mode.SCALE_AB,
    "--scaleB": Mode.SCALE_AB,
    "--scaleC": Mode.SCALE_CD,
    "--scaleD": Mode.SCALE_CD,
}
_FLAG_BITS = {2: Mode.CU_EFFICIENCY, 4: Mode.FP16_ALT_IMPL, 16: Mode.FP16_ALT_IMPL_ROUND}
_REQUIRED = object()


def read_bench_lines(log: str | Iterable[str]) -> Iterator[Command[Gemm]]:
    """Each bench command in a log. Other lines are passed over, and a bad command does not stop the rest."""
    for number, line in joined_lines(log, _FLAG):
        if command := _COMMAND.search(line):
            try:
                flags = _Flags(command[2])
                problem = _problem(flags, is_rocblas=command[1].lower() == "rocblas")
                yield Command(number, (problem,), ignored_flags=flags.unread()) if problem else Command(number)
            except KGraphError as error:
                yield Command(number, error=str(error))


class _Flags:
    def __init__(self, text: str) -> None:
        self._words: dict[str, list[str]] = {}
        self._spellings: dict[str, str] = {}
        self._read: set[str] = set()
        words: list[str] = []
        for word in re.sub("[=\"'`]", " ", text).split():
            if _FLAG.fullmatch(word):
                flag = _SYNONYMS.get(word, word)
                self._spellings[flag], words = word, self._words.setdefault(flag, [])
            elif not self._words:
                raise ArgumentError(f"{reprlib.repr(word)} is not a flag")
            else:
                words.append(word)

    def get(self, flag: str, convert: Callable[[str], Any], default: Any = _REQUIRED) -> Any:
        self._read.add(flag)
        if flag not in self._words:
            if default is _REQUIRED:
                raise ArgumentError(f"{flag} is missing")
            return default
        words, spelling = self._words[flag], self._spellings[flag]
        if len(set(words)) != 1:
            raise ArgumentError(f"{spelling} takes one value, not {reprlib.repr(words) if words else 'none'}")
        try:
            return convert(words[0])
        except ArgumentError as error:
            raise ArgumentError(f"{spelling} {error}, not {reprlib.repr(words[0])}") from None

    def is_on(self, flag: str) -> bool:
        self._read.add(flag)
        return self._words.get(flag, ["0"]) not in (["0"], ["false"])

    def unread(self) -> tuple[str, ...]:
        return tuple(flag for flag in self._words if flag not in self._read and not _IRRELEVANT.fullmatch(flag))


def _count(word: str) -> int:
    if not re.fullmatch("[0-9]{1,19}", word):
        raise ArgumentError("must be a whole number")
    return int(word)


def _scalar(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        raise ArgumentError("must be a number") from None
    return value if not math.isnan(value) else math.inf  # rocBLAS logs nan for a scalar on the device: any value


def _one_of(*names: str) -> Callable[[str], str]:
    def convert(word: str) -> str:
        if word.lower() not in map(str.lower, names):
            raise ArgumentError(f"must be {' or '.join(names)}")
        return word.lower()

    return convert


def _type(word: str) -> DType:
    name = word.lower().removeprefix("c_").removesuffix("_r").removesuffix("_fnuz")
    try:
        return as_dtype(_TYPE_LETTERS.get(name, name))
    except ArgumentError:
        raise ArgumentError("must be a real type that kgraph knows, such as f16_r, bf16_r, f8_r or i8_r") from None


def _problem(flags: _Flags, is_rocblas: bool) -> Gemm | None:
    function = flags.get("-f", str.lower, "gemm" if is_rocblas else "matmul")
    if not _GEMM_FUNCTION.fullmatch(function):
        return None
    sizes = [flags.get(flag, _count) for flag in ("-m", "-n", "-k")]
    batch = flags.get("--batch_count", _count, 1)
    transposes = [flags.get(flag, _one_of("N", "T", "C"), "N") for flag in ("--transA", "--transB")]
    precision = flags.get("-r", _type, DType.F32 if is_rocblas else DType.F16)
    a, b, c, d = (flags.get(f"--{tensor}_type", _type, None) for tensor in "abcd")
    ldc, ldd = (flags.get(flag, _count, 0) for flag in ("--ldc", "--ldd"))
    if c and d and c is not d:
        raise ArgumentError(f"--c_type is {c} and --d_type is {d}, but a logic file has one type for both")
    modes = [mode for flag, mode in _SWITCHES.items() if flags.is_on(flag)]
    modes += [mode for bit, mode in _FLAG_BITS.items() if flags.get("--flags", _count, 0) & bit]
    is_xf32 = "xf32" in flags.get("--compute_type", str.lower, "")
    if (is_xf32 or flags.is_on("--math_mode")) and (a or precision) is DType.F32:
        modes.append(Mode.XF32)
    if function.startswith("gemm_batched") or flags.is_on("--batch_mode"):
        modes.append(Mode.POINTER_BATCHED)
    has_one_type = is_rocblas and "_ex" not in function
    modes += [Mode.C_EQUALS_D] * has_one_type
    activation = flags.get("--activation_type", _one_of("none", "relu", "gelu", "swish", "silu"), "none")
    fields = {
        "dtype": a or precision,
        "b_dtype": b or precision,
        "out_dtype": d or c or precision,
        "compute_dtype": None if is_xf32 else flags.get("--compute_type", _type, precision if has_one_type else None),
        "lda": flags.get("--lda", _count, 0) or None,
        "ldb": flags.get("--ldb", _count, 0) or None,
        "ldc": max(ldc, ldd) or None,  # the larger is the one that can break a limit
        "alpha": flags.get("--alpha", _scalar, 1.0),
        "beta": flags.get("--beta", _scalar, 0.0),
        "bias": flags.is_on("--bias_vector"),
        "activation": {"none": None, "swish": "silu"}.get(activation, activation),
        "deterministic": flags.is_on("--atomics_not_allowed"),
        "workspace_limit": flags.get("--workspace", _count, None),
    }
    try:
        return Gemm.from_blas(transposes[0], transposes[1], sizes[0], sizes[1], sizes[2], batch, modes=modes, **fields)
    except KGraphError as error:  # its message starts with the field, whose flag has the same name
        flagged = re.sub(r"^(?=[mnk] )", "-", re.sub(r"^(?=ld|batch)", "--", str(error)))
        raise ArgumentError(flagged.replace("--batch ", "--batch_count ")) from None
