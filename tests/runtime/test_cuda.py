"""What a launch hands to the CUDA driver, as NVIDIA's own bindings read it. A stand-in takes the driver's place."""

import ctypes
import gc
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import pytest
import simulated_gpu

import kgraph as kg
from kgraph.dtypes import DType
from kgraph.errors import ToolError
from kgraph.runtime import cuda, repeats, steps
from kgraph.runtime.device import Box

bindings = pytest.importorskip("cuda.bindings.driver")
HIGH = 7 << 40  # so that a handle which is cut to 32 bits shows


class Gpu(simulated_gpu.IdleGpu):
    context, current, launcher = HIGH, cuda.CudaDevice.current, cuda.CudaDevice.launcher

    def load(self, code, entry, shared_bytes):
        return HIGH + 1


@pytest.fixture
def driver(monkeypatch):
    """It has a stack of `contexts`, notes the `last` call, and answers with its `status`."""
    driver = SimpleNamespace(contexts=[HIGH], last=None, status=0)

    @CFUNCTYPE(c_int, POINTER(c_uint64))
    def get_context(found):
        found[0] = driver.contexts[-1]
        return 0

    @CFUNCTYPE(c_int, *[c_void_p] * 4)
    def launch(address, *rest):
        x = bindings.CUlaunchConfig(_ptr=address)
        shape = x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ, x.sharedMemBytes
        first = bindings.CUlaunchAttribute(_ptr=c_uint64.from_address(address + 40).value)  # x.attrs has only its own
        attributes = [(first.id.name, first.value.programmaticStreamSerializationAllowed)] * x.numAttrs
        driver.last = driver.contexts[-1], shape, int(x.hStream), attributes, *rest
        return driver.status

    @CFUNCTYPE(
        c_int, c_void_p, c_int, c_int, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
    )
    def encode(dest, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        names = bindings.CUtensorMapDataType(kind).name, bindings.CUtensorMapSwizzle(swizzle).name
        driver.last = dest, address, sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank], *names
        return driver.status

    @CFUNCTYPE(c_int, c_void_p, c_void_p)
    def replace(*arguments):
        driver.last = arguments
        return driver.status

    def untyped(function):
        """As a library's functions are."""
        return ctypes.CDLL(None)._FuncPtr(ctypes.cast(function, c_void_p).value)

    driver.functions = {"cuCtxGetCurrent": get_context, "cuLaunchKernelEx": launch, "cuTensorMapEncodeTiled": encode}
    driver.functions["cuTensorMapReplaceAddress"] = replace
    library = SimpleNamespace(**{name: untyped(function) for name, function in driver.functions.items()})
    monkeypatch.setattr(cuda, "_direct", lambda: library)
    monkeypatch.setattr(cuda, "cuda", lambda: bindings)
    monkeypatch.setattr(bindings, "cuCtxPushCurrent", lambda context: driver.contexts.append(context) or (0,))
    monkeypatch.setattr(bindings, "cuCtxPopCurrent", driver.contexts.pop)
    return driver


@pytest.mark.parametrize("context", [HIGH, 0])
def test_a_launch_has_its_shape_its_stream_and_its_gpus_context(driver, context):
    driver.contexts[0], table = context, (c_void_p * 2)()
    early = ("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)
    for attributes in ([], [early]):
        launch = Gpu(0).launcher(HIGH + 1, 384, 1024, bool(attributes))
        launch(table, (2**31 - 1, 3, 2), HIGH + 2)
        shape = 2**31 - 1, 3, 2, 384, 1, 1, 1024
        assert driver.last == (HIGH, shape, HIGH + 2, attributes, HIGH + 1, ctypes.addressof(table), None)
    driver.status = 701
    with pytest.raises(ToolError, match="LAUNCH_OUT_OF_RESOURCES"):
        launch(table, (1, 1, 1), 0)
    assert driver.contexts == [context]


def test_a_tensor_map_has_its_tensor_and_its_box(driver):
    encoder = cuda.TensorMapEncoder(Box(DType.BF16, (64, 4, 1), (1, 2, 1), 128))
    encoder.write(HIGH, HIGH + 16, (72, 9, 5), (160, 2**34))
    names = "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", "CU_TENSOR_MAP_SWIZZLE_128B"
    assert driver.last == (HIGH, HIGH + 16, [72, 9, 5], [160, 2**34], [64, 8, 1], [1, 2, 1], *names)
    assert encoder.move(HIGH, HIGH + 32) and driver.last == (HIGH, HIGH + 32)
    driver.status = 1
    assert not encoder.move(HIGH, HIGH)
    with pytest.raises(ToolError, match="INVALID_VALUE"):
        encoder.write(HIGH, HIGH, (1, 1, 1), (16, 16))


@pytest.mark.slow
def test_a_growing_cache_takes_no_more_memory(driver, monkeypatch):
    torch = pytest.importorskip("torch")
    simulated_gpu.compile_to_graphs(monkeypatch)
    simulated_gpu.install(monkeypatch, torch, Gpu)
    monkeypatch.setattr(steps, "TensorMapEncoder", cuda.TensorMapEncoder)
    monkeypatch.setattr(repeats, "LOWEST_USUAL_ADDRESS", 1)
    monkeypatch.setenv("KGRAPH_CACHE_DIR", f"{os.environ['KGRAPH_CACHE_DIR']}/simulated")
    q, k = torch.empty(1, 8, 1, 64).half(), torch.empty(1, 2, 4096, 64).half()

    def blocks_after(lengths):
        for length in lengths:
            kg.attention(q, k[:, :, :length], k[:, :, :length])
        gc.collect()
        return sys.getallocatedblocks()

    try:
        simulated_gpu.forget_everything()
        blocks_after(range(992, 4096, 32))
        early, late = blocks_after(range(1000, 2500)), blocks_after(range(2500, 4000))
    finally:
        simulated_gpu.forget_everything()
    assert late - early < 2000
