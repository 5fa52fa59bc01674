"""Launching on AMD's GPUs, through HIP's C interface: against a stand-in, and against the real library with no GPU."""

import ctypes
import functools
import gc
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import hip_stand_in
import numpy as np
import pytest
from lending import ROCM, Lent, on_host
from simulated_gpu import forget_everything

import kgraph as kg
from kgraph import lang
from kgraph.bench import suites
from kgraph.dtypes import DType
from kgraph.errors import ArgumentError, LimitError, ToolError
from kgraph.planning import tuning
from kgraph.planning.trials.devices import Gpu
from kgraph.runtime import dlpack, driver, libamdhip
from kgraph.runtime.arrays import library_of
from kgraph.runtime.buffers import Allocation, DeviceArray
from kgraph.runtime.steps import Launcher
from kgraph.runtime.tables import KernelLaunch

HAS_GPU = any(Path("/dev", name).exists() for name in ("kfd", "nvidiactl"))
HAS_HIP_5 = any("HIP_VERSION_MAJOR 5" in file.read_text() for file in Path("/usr/include/hip").glob("hip_version.h"))
pytestmark = pytest.mark.skipif(HAS_GPU or not HAS_HIP_5, reason="needs Debian 12's libamdhip64-dev, and no real GPU")


@pytest.fixture
def searching(monkeypatch):
    """Says where kgraph will look for the library."""
    yield lambda *paths: (forget_everything(), monkeypatch.setattr(libamdhip, "candidates", lambda: map(str, paths)))
    gc.collect()  # memory goes back to the library that it came from
    forget_everything()


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.set(version=60241134, devices=2, drops_launches=0, architecture=b"gfx942:sramecc+:xnack-")
        self.calls()

    def set(self, **variables):
        for name, value in variables.items():
            (ctypes.c_char * 256 if isinstance(value, bytes) else ctypes.c_int).in_dll(self.library, name).value = value

    def calls(self):
        """Those that have named a stream, since the last time that this was asked."""
        log = (ctypes.c_char * 2**16).in_dll(self.library, "calls")
        lines, log.value = log.value.decode().splitlines(), b""
        return lines


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    return tmp_path_factory.mktemp("rocm")


@pytest.fixture
def amd(clang, rocm, searching, monkeypatch):
    path = next(rocm.glob("lib/*"), None) or hip_stand_in.build(rocm)
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    searching(path)
    yield (stand_in := StandIn(path))
    stand_in.set(devices=0)  # it stays loaded, and so other tests may find it


@pytest.fixture
def rocm_tensor(amd, monkeypatch):
    """Makes tensors that say what those of ROCm's PyTorch do. The current stream of GPU n is 70 + n."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.version, "hip", "6.2.41134")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 70 + ordinal, raising=False)
    kinds = [type("OnGpu", (torch.Tensor,), {"is_cuda": True, "get_device": lambda _, n=n: n}) for n in range(3)]
    return lambda array, ordinal=0: torch.from_numpy(array).as_subclass(kinds[ordinal])


def lent(array, ordinal=0):
    return Lent(array, (ROCM, ordinal))


def fetched(array):
    return pytest.importorskip("torch").from_dlpack(on_host(array)).numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.03, rtol=5e-3)


@lang.kernel(x=lang.In("M 64"), total=lang.Accumulate("1 64"))
def add_rows(x, total):
    total.atomic_add((lang.Span(0, 1), slice(None)), x[lang.grid(x.shape[0], tile=4), :].sum(0))


@lang.plan(x=lang.In("M 64"), total=lang.Out("1 64"))
def column_sums(x, total):
    lang.clear(total)
    add_rows(x, total)


def test_the_declarations_are_the_headers(clang):
    def condition(own, declared):
        if issubclass(declared, ctypes._Pointer):
            return f"sizeof(*{own}()) == {ctypes.sizeof(declared._type_)}"
        number = {"i": "int", "I": "unsigned", "L": "size_t", "B": "unsigned char"}.get(declared._type_)
        return f"std::is_same_v<{own}, {number}>" if number else f"std::is_pointer_v<{own}>"

    lines = ["#define __HIP_PLATFORM_AMD__", "#define __HIP_DISABLE_CPP_FUNCTIONS__"]
    lines += ["#include <hip/hip_runtime_api.h>", "#include <tuple>"]
    lines.append("template <class... A> std::tuple<A...> of(hipError_t (*)(A...));")
    lines.append(f"static_assert(hipErrorNoDevice == {libamdhip._NO_DEVICE});")
    for name, arguments in libamdhip.SIGNATURES.items():
        taken = f"decltype(of({name}))"
        lines.append(f"static_assert(std::tuple_size_v<{taken}> == {len(arguments)});")
        for number, declared in enumerate(arguments):
            lines.append(f"static_assert({condition(f'std::tuple_element_t<{number}, {taken}>', declared)});")
    for name in (name for name, _ in libamdhip.Properties._fields_ if not name.startswith("_")):
        field = getattr(libamdhip.Properties, name)
        lines.append(f"static_assert(offsetof(hipDeviceProp_t, {name}) == {field.offset});")
        lines.append(f"static_assert(sizeof(hipDeviceProp_t::{name}) == {field.size});")
    subprocess.run([clang, "-std=c++17", "-fsyntax-only", "-xc++", "-"], input="\n".join(lines), text=True, check=True)


def test_the_real_library_loads_and_sees_no_gpu(searching, kgraph):
    searching("libamdhip64.so")
    with pytest.raises(ToolError, match=r"HIP 5\.\d+ \(libamdhip64.so\) sees no GPU; it needs the amdgpu driver"):
        kg.matmul(*[lent(np.ones((8, 8), np.float16))] * 2)
    done = kgraph("doctor", "--no-run")
    assert done.returncode == 0 and "sees no GPU" in done.stdout and "There is no GPU" in done.stdout


def test_the_library_is_the_loaded_one_or_pytorchs_or_else_that_of_rocm_path(tmp_path, monkeypatch):
    files = [tmp_path / "torch/lib/libamdhip64.so", tmp_path / "rocm/lib/libamdhip64.so.7"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    (tmp_path / "torch/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    ctypes.CDLL("libamdhip64.so")
    loaded, *others = libamdhip.candidates()
    assert loaded in Path("/proc/self/maps").read_text() and others[:3] == [*map(str, files), "libamdhip64.so"]


def test_a_rocm_that_does_not_load_is_named_and_not_passed_over(searching, tmp_path):
    searching(tmp_path / "libamdhip64.so", "libamdhip64.so")
    with pytest.raises(
        ToolError, match=r"needs ROCm 6.0 or later, whose runtime did not load \(.*No such file.*ROCM_PATH"
    ):
        kg.matmul(*[lent(np.ones((8, 8), np.float16))] * 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("version", 50731921, "an AMD GPU needs ROCm 6.0 or later, but this is HIP 5.7"),
        ("architecture", b"gfx1100", "kgraph runs on AMD's gfx90a, gfx942, gfx950, and Stand-in Instinct is gfx1100"),
    ],
)
def test_an_old_rocm_and_a_card_with_no_target_say_what_is_needed(amd, kgraph, name, value, message):
    amd.set(**{name: value})
    with pytest.raises(kg.KGraphError, match=message):
        kg.matmul(*[lent(np.ones((8, 8), np.float16))] * 2)
    assert message in kgraph("doctor", "--no-run").stdout and amd.calls() == []


def test_pytorchs_tensors_run_on_their_gpu_and_its_current_stream(amd, rocm_tensor, random):
    a, b, bias = random(40, 72, dtype="f16"), random(24, 72, dtype="f16").T, random(24, dtype="f16")
    for ordinal in (1, 0):
        y = kg.matmul(*(rocm_tensor(x, ordinal) for x in (a, b)), alpha=0.5, bias=rocm_tensor(bias, ordinal))
        assert_close(y.numpy(), 0.5 * (a.astype(float) @ b) + bias)
        assert amd.calls() == [f"launch on GPU {ordinal}, stream {70 + ordinal}"]
        assert libamdhip.result_of(libamdhip.hip().hipGetDevice) == 0
    assert kg.matmul(rocm_tensor(a[:0]), rocm_tensor(b)).shape == (0, 24) and amd.calls() == []
    with pytest.raises(ArgumentError, match=r"for sm_90, but the arrays are on Stand-in .*; use target='gfx942'"):
        kg.matmul(rocm_tensor(a), rocm_tensor(b), target="sm_90")
    with pytest.raises(ToolError, match="sees 2 GPU"):
        kg.matmul(rocm_tensor(a, 2), rocm_tensor(b, 2))


def test_a_plan_of_dlpack_arrays_waits_and_lends_its_result(amd, random):
    a, b = random(24, 256, dtype="f16"), random(256, 16, dtype="f16")
    plan = kg.plan(kg.Gemm(24, 16, 256, "f16", "rrr", deterministic=True), split_k=2)
    y = plan(left := lent(a, 1), lent(b, 1))
    *launches, last = amd.calls()
    assert launches[1:] and set(launches) == {"launch on GPU 1, stream 0"} and last == "wait on GPU 1, stream 0"
    assert set(left.streams) == {0} and y.__dlpack_device__() == (ROCM, 1) and amd.library.live_allocations() == 1
    taken = fetched(y)
    del y
    assert_close(taken, a.astype(float) @ b)
    assert amd.library.live_allocations() == 1
    del taken
    assert amd.library.live_allocations() == 0


def test_dlpack_arrays_join_the_stream_of_a_tensor_beside_them(amd, rocm_tensor, random):
    x, total = random(10, 64), np.ones((1, 64), np.float32)
    (plan := kg.plan(column_sums))(rocm_tensor(x), out := lent(total))
    assert (
        amd.calls() == [f"{call} on GPU 0, stream 70" for call in ("fill", "launch", "wait")] and out.streams[-1] == 70
    )
    assert_close(total[0], x.sum(0))
    assert_close(fetched(kg.plan(add_rows)(lent(x)))[0], x.sum(0))  # a sum that kgraph allocates starts at zero
    amd.calls()
    total.flags.writeable = False
    for message, array in {"read-only": total, "no gaps": np.ones((1, 128), np.float32)[:, ::2]}.items():
        with pytest.raises(ArgumentError, match=message):
            plan(lent(x), lent(array))
    assert amd.calls() == []


def test_packed_attention_takes_dlpack_arrays(amd, random):
    arrays = [*(random(20, 2, 32, dtype="f16") for _ in "qkv"), *[np.array([0, 7, 20], np.int32)] * 2]
    found = kg.attention_packed(*map(lent, arrays), return_lse=True)
    for ours, simulated in zip(found, kg.attention_packed(*map(Lent, arrays), return_lse=True), strict=True):
        assert_close(fetched(ours), simulated)


def test_memory_and_its_errors(amd):
    gpu, block = Gpu(), np.arange(3, dtype=np.uint8)
    gpu.repeat(memory := gpu.allocate(20), block)
    assert (gpu.fetch(memory) == np.resize(block, 20)).all()
    table = DeviceArray(np.arange(12, dtype=np.int32).reshape(3, 4))
    view = dlpack.Array(table.gpu.place, DType.I32, (3, 2), (-4, 2), table.address + 32, table)
    assert (library_of(view).fetch(view) == table.host[::-1, ::2]).all()
    with pytest.raises(ToolError, match="hipMalloc reports hipErrorOutOfMemory"):
        Allocation(driver.first_gpu(), 2**40)
    assert amd.library.hipGetLastError() == 0
    code = SimpleNamespace(function=lambda gpu: None, shared_bytes=0)
    launcher = Launcher(KernelLaunch("wide", code, (0, 1, 1), 256, False, (), ()), 0, driver.first_gpu())
    launcher.packed([2**24 - 1, 1], (0,), None)
    with pytest.raises(LimitError, match=r"wide would need a grid of \[16777216, 1, 1\]; the limit is \(16777215,"):
        launcher.packed([2**24, 1], (0,), None)  # HIP counts a launch's threads in 32 bits


@pytest.mark.slow
def test_the_commands_check_and_time_a_gemm(amd, kgraph):
    run = json.loads(kgraph("gemm", 40, 24, 72, "--json").stdout)["run"]
    assert run["correct"] and (run["device"], run["seconds"]) == ("Stand-in Instinct", pytest.approx(11e-6))
    done = kgraph("doctor")
    assert (
        done.returncode == 0 and "ok  HIP runtime    6.2 (" in done.stdout and done.stdout.count("is correct on") == 3
    )
    assert "ok  AMD GPU 1      Stand-in Instinct (gfx942, 6 multiprocessors, 8 GiB): target gfx942" in done.stdout
    amd.set(drops_launches=1)
    done = kgraph("doctor")
    assert done.returncode == 1 and "no  GEMM           wrong on" in done.stdout


@pytest.mark.slow
def test_the_tuners_children_find_it_through_rocm_path(amd, kgraph, tmp_path):
    done = kgraph("tune", 32, 32, 64, "--candidates", 1, "--jobs", 1, "--database", tmp_path / "tuning.db")
    assert done.returncode == 0 and "11.0 us, of 1 tried" in done.stdout
    with tuning.Database(tmp_path / "tuning.db") as database:
        assert database.hardware() == [tuning.Hardware("Stand-in Instinct", "gfx942", 6)]


def test_bench_has_rocms_peers_and_refuses_nvidias_suites(rocm_tensor, kgraph, monkeypatch):
    def too_large():
        raise LimitError("it needs 144 KiB")

    torch = sys.modules["torch"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *shape, device, dtype: randn(*shape, dtype=dtype).as_subclass(kind))
    kind, first = type(rocm_tensor(np.ones(1))), suites.SUITES["gemm-large"][0]
    monkeypatch.setitem(suites.SUITES, "gemm-large", [functools.partial(first.func, 40, 24, 72), too_large])
    done = kgraph("bench", "gemm-large", "--json")
    (workload,) = json.loads(done.stdout)["gemm-large"]["workloads"]
    assert list(workload["seconds"]) == ["kgraph", "hipblas"] and "leaves out its workload 2" in done.stderr
    assert "gemm-sm80 cannot run on Stand-in Instinct: its kernels are for sm_80" in kgraph("bench", "gemm-sm80").stderr
