"""NVIDIA's GPUs, through the CUDA driver; and their tensor maps."""

from __future__ import annotations

import ctypes
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from types import ModuleType
from typing import Any

from kgraph.dtypes import DType
from kgraph.errors import ToolError, require
from kgraph.runtime.compiler import CUDA_12_EXTRA, CUDA_EXTRA, cuda_major
from kgraph.runtime.device import Box, Device, Launch, Place
from kgraph.targets import target_for
from kgraph.targets.records import Target

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_Pointer, _STAYING = ctypes.c_void_p, nullcontext()
_pack_configuration = struct.Struct("=7I4xQQI4x").pack  # a CUlaunchConfig
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each release of CUDA; they run the binaries of all its minor versions
MAP_TYPES = {DType.F16: "FLOAT16", DType.BF16: "BFLOAT16", DType.F32: "FLOAT32", DType.I32: "INT32"}
MAP_TYPES |= {DType.U32: "UINT32", DType.I64: "INT64"} | {dtype: "UINT8" for dtype in DType if dtype.bits == 8}


@cache
def cuda() -> ModuleType:
    try:
        library = ctypes.CDLL(_LIBRARY)  # quicker than the bindings
    except OSError as error:
        raise ToolError(f"an NVIDIA GPU needs its driver, which did not load ({error})") from None
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    _require_release(version.value, min(_FIRST_DRIVERS))
    extra = CUDA_12_EXTRA if version.value < 13000 else CUDA_EXTRA
    driver = require("cuda.bindings.driver", "running on an NVIDIA GPU", extra)
    _require_release(version.value, cuda_major(), f"; or stay with it: pip install {CUDA_12_EXTRA}")
    try:
        checked(driver.cuInit(0))
    except Exception as error:  # the bindings load the library on first use, and raise their own kinds of error
        raise ToolError(f"no usable NVIDIA driver ({error})") from error
    return driver


@cache
def _direct() -> ctypes.CDLL:
    """For the functions that every launch needs. The bindings take longer to convert arguments than these do to run."""
    return ctypes.CDLL(_LIBRARY)


def _require_release(version: int, major: int, otherwise: str = "") -> None:
    if version < 1000 * major:
        drivers = f"driver {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "a newer driver"
        raise ToolError(
            f"NVIDIA's driver is for CUDA {_dotted(version)}, which is too old: CUDA {major} needs {drivers}. "
            f"Upgrade it{otherwise}"
        )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise ToolError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


class CudaDevice(Device):
    VISIBILITY = ("CUDA_VISIBLE_DEVICES",)

    def __init__(self, ordinal: int) -> None:
        driver, self.place = cuda(), Place("cuda", ordinal)
        self._handle = checked(driver.cuDeviceGet(ordinal))
        self.name = checked(driver.cuDeviceGetName(128, self._handle)).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._capability, self.architecture = 10 * major + minor, f"sm_{major}{minor}"
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.memory_bytes = checked(driver.cuDeviceTotalMem(self._handle))

    @staticmethod
    def version() -> str:
        return _dotted(checked(cuda().cuDriverGetVersion()))

    @staticmethod
    def count() -> int:
        return checked(cuda().cuDeviceGetCount())

    @cached_property
    def context(self) -> Any:
        """The one that PyTorch and CuPy use."""
        return checked(cuda().cuDevicePrimaryCtxRetain(self._handle))

    def runs(self, target: Target) -> bool:
        return target.runs_on(self._capability)

    @property
    def target(self) -> str:
        return target_for(self._capability, self.shared_bytes).name

    def _attribute(self, name: str) -> int:
        attribute = getattr(cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(cuda().cuDeviceGetAttribute(attribute, self._handle))

    def current(self) -> AbstractContextManager[None]:
        return _STAYING if self._is_current() else self._pushed()

    @cached_property
    def _is_current(self) -> Callable[[], bool]:
        get, own, cell = _direct().cuCtxGetCurrent, int(self.context), ctypes.c_uint64 * 1

        def is_current() -> bool:
            get(found := cell())
            return found[0] == own

        return is_current

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        checked(cuda().cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cuda().cuCtxPopCurrent()

    def load(self, code: bytes, entry: str, shared_bytes: int) -> Any:
        driver = cuda()
        with self.current():
            function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(code)), entry.encode()))
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, attribute, shared_bytes))
        return function

    def launcher(self, function: Any, threads: int, shared_bytes: int, early: bool) -> Launch:
        start, handle, is_current = _direct().cuLaunchKernelEx, _Pointer(int(function)), self._is_current
        attributes = _early_start().getPtr()

        def launch(table: Any, grid: Sequence[int], stream: int) -> None:
            x, y, z = grid
            configuration = _pack_configuration(x, y, z, threads, 1, 1, shared_bytes, stream, attributes, early)
            if is_current():
                status = start(configuration, handle, table, None)
            else:
                with self._pushed():
                    status = start(configuration, handle, table, None)
            if status:
                raise _refusal(status)

        return launch

    def synchronize(self, stream: int | None = None) -> None:
        with self.current():
            checked(cuda().cuCtxSynchronize() if stream is None else cuda().cuStreamSynchronize(stream))

    def allocate(self, size: int) -> int:
        return int(checked(cuda().cuMemAlloc(size)))

    def free(self, address: int) -> None:
        cuda().cuMemFree(address)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        checked(cuda().cuMemsetD8Async(address, byte, size, stream))

    def upload(self, dest: int, source: int, size: int) -> None:
        checked(cuda().cuMemcpyHtoD(dest, source, size))

    def download(self, dest: int, source: int, size: int) -> None:
        checked(cuda().cuMemcpyDtoH(dest, source, size))

    def copy(self, dest: int, source: int, size: int) -> None:
        checked(cuda().cuMemcpyDtoD(dest, source, size))

    def create_event(self) -> Any:
        return checked(cuda().cuEventCreate(0))

    def record(self, event: Any, stream: int) -> None:
        checked(cuda().cuEventRecord(event, stream))

    def seconds_between(self, start: Any, end: Any) -> float:
        return checked(cuda().cuEventElapsedTime(start, end)) / 1e3

    def destroy_event(self, event: Any) -> None:
        cuda().cuEventDestroy(event)


def _refusal(status: int) -> ToolError:
    return ToolError(f"the CUDA driver reports {cuda().CUresult(status).name}")


@cache
def _early_start() -> Any:
    """The attribute of a kernel that may start before the one ahead of it in the stream has ended."""
    driver, attribute = cuda(), cuda().CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class TensorMapEncoder:
    """For one box."""

    def __init__(self, box: Box) -> None:
        driver, swizzle, rank = cuda(), f"{box.swizzle}B" if box.swizzle else "NONE", len(box.sides)
        kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{MAP_TYPES[box.dtype]}")
        steps, short = box.steps or (1,) * rank, struct.Struct(f"={rank}I").pack
        modes = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 cost an H200 a tenth of DRAM's rate
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._encode, self._replace = _direct().cuTensorMapEncodeTiled, _direct().cuTensorMapReplaceAddress
        self._kind, self._rank = int(kind), rank
        self._sizes, self._pitches = struct.Struct(f"={rank}Q").pack, struct.Struct(f"={rank - 1}Q8x").pack
        self._rest = short(*map(operator.mul, box.sides, steps)), short(*steps), *map(int, modes)

    def write(self, dest: int, address: int, sizes: Sequence[int], pitches: Sequence[int]) -> None:
        """The map of the tensor at `address`. Call it while the GPU is current."""
        tensor = _Pointer(address), self._sizes(*sizes), self._pitches(*pitches)
        if status := self._encode(_Pointer(dest), self._kind, self._rank, *tensor, *self._rest):
            raise _refusal(status)

    def move(self, dest: int, address: int) -> bool:
        """Give a map another address, far sooner than `write` can. It may fail, as when no GPU is current."""
        return not self._replace(_Pointer(dest), _Pointer(address))
