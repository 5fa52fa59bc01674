import gc
import os
import subprocess
import sys
from pathlib import Path

import hip_on_host
import numpy as np
import pytest
from hypothesis import settings

import kgraph as kg
from kgraph import lang
from kgraph.cli import main
from kgraph.dtypes import as_dtype
from kgraph.errors import ToolError
from kgraph.runtime.compiler import compile_hip, find_clang

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000, 20, 20)  # the cached graphs make a large heap, which each full collection walks


def pytest_collection_modifyitems(items):
    """A test that takes a GPU from a fixture is marked, so that `pytest -m gpu` runs just those."""
    for item in items:
        chosen = getattr(item, "callspec", None) and [item.callspec.params.get(x) for x in ("device", "everywhere")]
        if "torch" in item.fixturenames or "gpu" in (chosen or ()):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGRAPH_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture
def random():
    generator = np.random.default_rng(7)
    return lambda *shape, dtype="f32": generator.standard_normal(shape).astype(as_dtype(dtype).numpy)


@pytest.fixture
def torch():
    """PyTorch, with a GPU that kgraph has a target for."""
    torch = pytest.importorskip("torch", reason="needs PyTorch and an H100")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs PyTorch and an H100")
    return torch


@pytest.fixture(scope="module")
def launches():
    """Those of a simulated GPU, on which PyTorch's CPU tensors then lie."""
    import simulated_gpu
    import torch

    with pytest.MonkeyPatch.context() as patch:
        simulated_gpu.forget_everything()
        simulated_gpu.compile_to_graphs(patch)
        patch.setenv("KGRAPH_CACHE_DIR", f"{os.environ['KGRAPH_CACHE_DIR']}/simulated")
        torch.manual_seed(0)
        yield simulated_gpu.install(patch, torch, simulated_gpu.SimulatedGpu)
    simulated_gpu.forget_everything()


@pytest.fixture(scope="module")
def short_way(launches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgraph.runtime.repeats.LOWEST_USUAL_ADDRESS", 1)  # the host's heap may lie below a GPU's memory
        yield


@pytest.fixture
def clang():
    try:
        compile_hip("", "gfx950")
    except ToolError:
        pytest.skip("needs clang 22 and lld 22, or ROCm")
    return find_clang()


@pytest.fixture
def kgraph(monkeypatch, capsys):
    """Runs a command in this process, which saves seconds of imports for each."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kgraph", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        with pytest.raises(SystemExit) as stopped:
            main()
        return subprocess.CompletedProcess(arguments, stopped.value.code, *capsys.readouterr())

    return run


class Simulator:
    def put(self, array):
        return array

    def get(self, array):
        return array

    def call(self, function, *args, **keywords):
        """Call with NumPy arrays, and get NumPy arrays back."""
        result = function(*map(self.put, args), **{name: self.put(value) for name, value in keywords.items()})
        return tuple(map(self.get, result)) if isinstance(result, tuple) else self.get(result)

    def run(self, graph, *args, pipeline=None, **keywords):
        return self.call(kg.plan(graph, pipeline=pipeline), *args, **keywords)


class Gpu(Simulator):
    def __init__(self, torch):
        self.torch = torch

    def put(self, array):
        """The copy keeps the array's strides, and its offset into the memory that it is a view of."""
        if not isinstance(array, np.ndarray):
            return array
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        flat = np.frombuffer(base.tobytes(order="A"), f"i{array.itemsize}").copy()
        memory = self.torch.from_numpy(flat).cuda().view(getattr(self.torch, array.dtype.name))
        offset = (array.ctypes.data - base.ctypes.data) // array.itemsize if array.size else 0
        return memory.as_strided(array.shape, [stride // array.itemsize for stride in array.strides], offset)

    def get(self, tensor):
        wide = tensor.float() if tensor.is_floating_point() else tensor
        return wide.cpu().numpy().astype(as_dtype(tensor.dtype).numpy)


@pytest.fixture
def gpu(torch):
    return Gpu(torch)


@pytest.fixture(params=["simulator", "gpu"])
def device(request):
    return Simulator() if request.param == "simulator" else request.getfixturevalue("gpu")


@pytest.fixture
def applying():
    """Gives a kernel that stores a function of whole arrays, in the shape and the type of `like`."""

    def kernel(function, inputs, like):
        tensors = {f"x{number}": lang.In(x.shape, x.dtype) for number, x in enumerate(inputs)}

        @lang.kernel(**tensors, y=lang.Out(like.shape, like.dtype))
        def applied(y, **xs):
            y[*[slice(None)] * like.ndim] = function(*(x[*[slice(None)] * len(x.shape)] for x in xs.values()))

        return applied

    return kernel


@pytest.fixture(params=["simulator", "hip", "gpu"])
def everywhere(request, applying, tmp_path):
    """Runs such a kernel, once it has been saved: as written and lowered; as HIP on the host; or on a GPU."""

    def run(function, inputs, like):
        kg.save(applying(function, inputs, like), tmp_path / "kernel.json")
        graph, inputs = kg.load(tmp_path / "kernel.json"), [np.ascontiguousarray(x) for x in inputs]
        if request.param == "hip":
            lowered, arguments = kg.plan(graph, "gfx942").stages[0].graph, {f"x{n}": x for n, x in enumerate(inputs)}
            return hip_on_host.run(
                request.getfixturevalue("clang"), tmp_path, lowered, {**arguments, "y": np.zeros_like(like)}, {}
            )[0]["y"]
        if request.param == "gpu":
            results = [request.getfixturevalue("gpu").call(kg.plan(graph, x), *inputs) for x in ("sm_80", "sm_90")]
        else:
            results = [kg.simulate(graph, *inputs), kg.compile(graph, "sm_80")(*inputs)]
        np.testing.assert_array_equal(*results)
        return results[0]

    return run


@pytest.fixture(scope="session")
def upstream_data():
    """Files from Tensile and Composable Kernel, which are kept beside the repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the upstream samples in ../shared/data")
    return folder
