"""The callers' arrays: NumPy's, PyTorch's, CuPy's and any with DLPack. No library is imported until one arrives."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from kgraph.dtypes import DType, as_dtype
from kgraph.errors import ArgumentError, LimitError
from kgraph.runtime import dlpack, driver, pytorch
from kgraph.runtime.buffers import Allocation, DeviceArray
from kgraph.runtime.device import CPU, Place
from kgraph.storage import WIDEST_ACCESS, Storage

_MOST_HOST_BYTES = 2**31  # more than the simulator takes
LOWEST_USUAL_ADDRESS = 2**40  # one above it is no offset from null, which saves asking
dtype_of, place_of = cache(as_dtype), cache(Place)


class ArraySpec(NamedTuple):
    """All that a launch depends on, of an array, but its address. Strides count elements."""

    device: Place
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0
    is_lent: bool = False  # it is on a GPU and came by DLPack, so kgraph cannot know its stream

    @classmethod
    def dense(cls, device: Place, dtype: DType, shape: tuple[int, ...], order: Sequence[int] = ()) -> ArraySpec:
        """`order` lists the axes from the outermost in memory."""
        strides, span = [1] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], span = span, span * shape[axis]
        return quick_spec((device, dtype, shape, tuple(strides), 0, False))

    @property
    def storage(self) -> Storage:
        return Storage.of(self.shape, self.strides, self.dtype, self.misalignment)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes

    @property
    def span(self) -> tuple[int, int]:
        """Where its bytes start and end, counted from its address."""
        start, end, item = 0, 1, self.dtype.bytes
        for size, stride in zip(self.shape, self.strides, strict=True):
            if (reach := (size - 1) * stride) < 0:
                start += reach
            else:
                end += reach
        return start * item, end * item

    def broadcast_to(self, shape: tuple[int, ...], name: str) -> ArraySpec:
        if shape == self.shape and 1 not in shape:
            return self
        padding = len(shape) - len(self.shape)
        if padding < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[padding:], strict=True)):
            raise ArgumentError(f"{name} has the shape {list(self.shape)}, which does not broadcast to {list(shape)}")
        strides = (0,) * padding + tuple(
            0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True)
        )
        return self._replace(shape=shape, strides=strides)

    def with_new_axis(self, axis: int) -> ArraySpec:
        return self._replace(
            shape=(*self.shape[:axis], 1, *self.shape[axis:]), strides=(*self.strides[:axis], 0, *self.strides[axis:])
        )


quick_spec = partial(tuple.__new__, ArraySpec)  # in half the time that ArraySpec(...) takes


class NumPy:
    def describe(self, array: Any) -> tuple[ArraySpec, int]:
        """An array's spec and address."""
        if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
            raise ArgumentError("an array must have this machine's byte order, and strides of whole elements; copy it")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return ArraySpec(CPU, dtype_of(array.dtype), array.shape, strides), self.address(array)

    def address(self, array: Any) -> int:
        return array.__array_interface__["data"][0]

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        _check_host_size(shape, dtype)
        return np.empty(shape, dtype.numpy)

    def empty_in_order(self, like: Any, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...]) -> Any:
        """`order` lists the axes from the outermost in memory."""
        if list(order) == sorted(order):
            return self.empty(like, shape, dtype)
        array = self.empty(like, tuple(shape[axis] for axis in order), dtype)
        return self.permuted(array, list(map(order.index, range(len(order)))))

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def on_host(self, array: Any) -> np.ndarray:
        """A CPU array as a NumPy array with the same memory."""
        return np.asarray(array)

    def fetch(self, array: Any) -> np.ndarray:
        """The values of an array of integers, from wherever it is."""
        if self.describe(array)[0].device == CPU:
            return self.on_host(array)
        return np.asarray(array.tolist()).reshape(array.shape)

    def copy(self, array: Any) -> Any:
        return array.copy()

    def clear(self, array: Any) -> None:
        array[...] = 0

    def check_writable(self, name: str, array: Any) -> None:
        """Refuse to write where the array's own library would."""

    def mark_written(self, array: Any) -> None:
        """Tell the array's library."""

    def stream(self, device: Place) -> int:
        raise NotImplementedError


class Torch(NumPy):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._dtypes = {dtype: getattr(self._torch, dtype.numpy_name, None) for dtype in DType}
        self._runtime = pytorch.runtime()

    def describe(self, array: Any) -> tuple[ArraySpec, int]:
        if not ((is_on_gpu := array.is_cuda) or array.is_cpu) or array.layout is not self._torch.strided:
            raise ArgumentError(f"a tensor must be dense, and on the CPU or a CUDA or ROCm device, not {array.device}")
        try:
            address, dtype = array.data_ptr(), dtype_of(array.dtype)
            place = place_of(self._runtime, array.get_device()) if is_on_gpu else CPU
            spec = quick_spec((place, dtype, array.shape, array.stride(), address % WIDEST_ACCESS, False))
        except RuntimeError as error:
            raise ArgumentError(f"a tensor must have a shape, strides and memory of its own: {error}") from None
        if address < LOWEST_USUAL_ADDRESS and address == array.storage_offset() * dtype.bytes and array.numel():
            raise ArgumentError("a tensor has no memory: its storage was freed, or it only stands for one")
        return spec, address

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        if not like.is_cuda:
            _check_host_size(shape, dtype)
        return like.new_empty(shape, dtype=self._dtypes[dtype])

    def on_host(self, array: Any) -> np.ndarray:
        bits = getattr(self._torch, f"int{8 * array.itemsize}")  # NumPy itself has no bf16
        return array.detach().resolve_neg().view(bits).numpy().view(dtype_of(array.dtype).numpy)

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes).detach()  # autograd forbids writing to a view that a Function returns

    def copy(self, array: Any) -> Any:
        return array.clone()

    def check_writable(self, name: str, array: Any) -> None:
        pytorch.check_writable(name, array)

    def mark_written(self, array: Any) -> None:
        pytorch.mark_written(array)

    def stream(self, device: Place) -> int:
        return self._torch._C._cuda_getCurrentRawStream(device.ordinal)  # torch.cuda.current_stream takes microseconds


class CuPy(NumPy):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._runtime = "hip" if self._cupy.cuda.runtime.is_hip else "cuda"

    def describe(self, array: Any) -> tuple[ArraySpec, int]:
        address, strides = array.data.ptr, tuple(stride // array.itemsize for stride in array.strides)
        place = place_of(self._runtime, array.device.id)
        return ArraySpec(place, dtype_of(array.dtype), array.shape, strides, address % WIDEST_ACCESS), address

    def address(self, array: Any) -> int:
        return array.data.ptr

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        with like.device:
            return self._cupy.empty(shape, dtype.numpy)

    def stream(self, device: Place) -> int:
        return self._cupy.cuda.get_current_stream(device.ordinal).ptr


class Driver(NumPy):
    def describe(self, array: Any) -> tuple[ArraySpec, int]:
        return describe(array.host)[0]._replace(device=array.gpu.place), array.address

    def address(self, array: Any) -> int:
        return array.address

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        return DeviceArray(np.empty(shape, dtype.numpy), upload=False)

    def clear(self, array: Any) -> None:
        array.gpu.clear(array.address, array.host.nbytes, 0)

    def stream(self, device: Place) -> int:
        return 0


class DLPack(NumPy):
    """Any other library. kgraph cannot allocate its arrays, so results are NumPy's, or on a GPU `dlpack.Array`s."""

    def describe(self, array: Any) -> tuple[ArraySpec, int]:
        if isinstance(x := dlpack.view(array), np.ndarray):
            return describe(x)
        return ArraySpec(x.device, x.dtype, x.shape, x.strides, x.address % WIDEST_ACCESS, is_lent=True), x.address

    def address(self, array: Any) -> int:
        return self.describe(array)[1]

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        spec = ArraySpec.dense(self.describe(like)[0].device, dtype, tuple(shape))
        if spec.device == CPU:
            return super().empty(like, shape, dtype)
        memory = Allocation(driver.device(spec.device), spec.bytes)
        return dlpack.Array(spec.device, dtype, spec.shape, spec.strides, memory.address, memory)

    def on_host(self, array: Any) -> np.ndarray:
        return dlpack.view(array)

    def fetch(self, array: Any) -> np.ndarray:
        spec, address = self.describe(array)
        if spec.device == CPU:
            return self.on_host(array)
        (start, end), gpu = spec.span if spec.bytes else (0, 0), driver.device(spec.device)
        memory = np.empty(end - start, np.uint8)
        with gpu.current():
            gpu.download(memory.ctypes.data, address + start, end - start)
        strides = [stride * spec.dtype.bytes for stride in spec.strides]
        return np.ndarray(spec.shape, spec.dtype.numpy, memory.data, -start, strides)

    def copy(self, array: Any) -> Any:
        raise ArgumentError(f"kgraph cannot copy a {type(array).__name__}; pass a NumPy, PyTorch or CuPy array")

    def clear(self, array: Any) -> None:
        """On a GPU, it must have no gaps."""
        spec, address = self.describe(array)
        if spec.device == CPU:
            self.on_host(array)[...] = 0
        else:
            driver.device(spec.device).clear(address, spec.bytes, 0)
            driver.device(spec.device).synchronize(0)

    def stream(self, device: Place) -> int:
        return 0


def _check_host_size(shape: Sequence[int], dtype: DType) -> None:
    if math.prod(max(size, 1) for size in shape) * dtype.bytes > (sys.maxsize if 0 in shape else _MOST_HOST_BYTES):
        raise LimitError(f"an array of {dtype}{list(shape)} is too large for the simulator; run this on a GPU")


def library_of(array: Any) -> NumPy:
    return _library(array.__class__)


@cache
def _library(kind: type) -> NumPy:
    if kind is DeviceArray:
        return Driver()
    for module, name, library in (("numpy", "ndarray", NumPy), ("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], name)):
            if library is Torch and pytorch.is_wrapper(kind):
                raise ArgumentError(f"a {kind.__name__} has no memory for a kernel to use; pass a plain tensor")
            return library()
    if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__"):
        return DLPack()
    raise ArgumentError(f"expected a NumPy, PyTorch or CuPy array, or one with __dlpack__; not {kind.__name__}")


def has_only_dlpack(array: Any) -> bool:
    return type(_library(array.__class__)) is DLPack


def viewable(array: Any) -> Any:
    """The same memory, in an array that has `shape`, `swapaxes` and indexing, which DLPack does not promise."""
    return dlpack.view(array) if has_only_dlpack(array) else array


def shared_stream(arrays: Mapping[str, Any], written: Collection[str], device: Place) -> int:
    """The stream for a call in which some arrays came by DLPack, whose libraries now make it wait for them.

    It is the current one of the first other array, or else the default one.
    """
    lent = {name: x for name, x in arrays.items() if has_only_dlpack(x)}
    stream = next((library_of(x).stream(device) for name, x in arrays.items() if name not in lent), 0)
    for name, array in lent.items():
        if dlpack.view(array, stream).read_only and name in written:
            raise ArgumentError(f"{name} is written, but its array is read-only")
    return stream


def describe(array: Any) -> tuple[ArraySpec, int]:
    return _library(array.__class__).describe(array)


def is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", hasattr(value, "__dlpack__")))


def synchronize(arrays: Iterable[Any]) -> None:
    for place in {describe(array)[0].device for array in arrays} - {CPU}:
        driver.device(place).synchronize()


def host_view(array: Any, spec: ArraySpec) -> np.ndarray:
    """A CPU array's memory, seen with another shape and strides."""
    host = library_of(array).on_host(array)
    strides = [stride * host.itemsize for stride in spec.strides]
    bits = np.lib.stride_tricks.as_strided(host.view(f"u{host.itemsize}"), tuple(spec.shape), strides)
    return bits.view(host.dtype)


def common_device(specs: Mapping[str, ArraySpec]) -> Place:
    device = None
    for spec in specs.values():
        if device and spec.device != device:
            places = (f"{name} is on {spec.device}" for name, spec in specs.items())
            raise ArgumentError(f"the arrays must be on one device, but {', '.join(places)}")
        device = spec.device
    return device or CPU


def refuse_read_only(name: str, array: np.ndarray) -> None:
    if not array.flags.writeable:
        raise ArgumentError(f"{name} is written, but its array is read-only")
