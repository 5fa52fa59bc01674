"""An H100 for PyTorch's CPU tensors. A binary is its kernel's graph, which is simulated from the bytes of a launch."""

import contextlib
import ctypes
import functools
import json
import sys

import numpy as np

from kgraph.runtime import driver, steps
from kgraph.runtime.cuda import CudaDevice
from kgraph.runtime.device import Place


def forget_everything():
    """All that a new process would lack."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("kgraph.runtime", "kgraph.plans", "kgraph.api")):
            for each in vars(module).values():
                if isinstance(each, functools._lru_cache_wrapper) and each.__module__ == name:
                    each.cache_clear()


class IdleGpu(CudaDevice):
    """It notes its launches, and runs none."""

    launches = None
    version = staticmethod(lambda: "13.0")
    current = staticmethod(contextlib.nullcontext)

    def __init__(self, ordinal):
        self.place, self.name, self.architecture = Place("cuda", ordinal), "Simulated H100", "sm_90"
        self._capability, self.shared_bytes, self.multiprocessors = 90, 227 * 1024, 132

    def load(self, code, entry, shared_bytes):
        return code

    def launcher(self, function, threads, shared_bytes, early):
        def launch(table, grid, stream):
            self.launches.append(function)
            self.run(function, list(grid), threads, ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p)))

        return launch

    def run(self, code, grid, threads, places):
        pass

    def synchronize(self, stream=None):
        pass

    def fill(self, address, byte, size, stream):
        ctypes.memset(address, byte, size)


class SimulatedGpu(IdleGpu):
    def run(self, code, grid, threads, places):
        from mock_gpu import at, view_of

        from kgraph.analysis.binding import value_of
        from kgraph.sim.run import run

        built = _executable(code)
        (maps, parameters, sizes), kernel = built.arguments, built.graph.kernel
        kinds = [np.uint64 if p.is_tensor else p.dtype.numpy for p in parameters] + [f"i{s.bits // 8}" for s in sizes]
        names = [p.name for p in parameters] + [size.data for size in sizes]
        values = {name: at(places[len(maps) + n], kinds[n])[0].item() for n, name in enumerate(names)}
        assert (grid, threads) == ([*(value_of(size, values) for size in built.grid), 1, 1, 1][:3], kernel.threads)
        for number, m in enumerate(maps):
            box = [kernel.parameter(m.parameter).dtype, list(m.box), list(m.steps), m.swizzle]
            pitches = [stride * box[0].bytes for stride in m.strides[1:]]
            lengths = [[value_of(x, values) for x in part] for part in (m.sizes, pitches)]
            assert places[number] % 64 == 0
            assert json.loads(ctypes.string_at(places[number])) == [box, *lengths, values[m.parameter]]
        arguments = {p.name: view_of(p, values) if p.is_tensor else values[p.name] for p in parameters}
        results, findings = run(built.graph, arguments, {size.data: values[size.data] for size in sizes})
        assert findings == []
        for name, result in results.items():
            arguments[name][...] = result


@functools.cache
def _executable(code):
    from kgraph.io.graphs import decode_graph
    from kgraph.runtime.launch import Executable

    return Executable(decode_graph(json.loads(code)))


class MapAsText:
    def __init__(self, box):
        self.box = box

    def write(self, dest, address, sizes, pitches):
        text = json.dumps([self.box, sizes, pitches, address], separators=(",", ":")).encode() + b"\0"
        assert len(text) <= 128
        ctypes.memmove(dest, text, len(text))

    def move(self, dest, address):
        self.write(dest, address, *json.loads(ctypes.string_at(dest))[1:3])
        return True


def install(patch, torch, kind):
    """Gives the list in which launches are noted."""
    patch.setitem(driver.RUNTIMES, "cuda", kind)
    patch.setattr(IdleGpu, "launches", [])
    patch.setattr(steps, "TensorMapEncoder", MapAsText)
    patch.setattr(torch.Tensor, "is_cuda", True)
    patch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    patch.setattr(guards := torch._C._dynamo.guards, "_empty_strided_cuda", guards._empty_strided_cpu, raising=False)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0, raising=False)
    return IdleGpu.launches


def compile_to_graphs(patch):
    from kgraph.io.graphs import encode_graph
    from kgraph.runtime.compiler import Binary
    from kgraph.runtime.launch import Executable

    def compiled(built, architecture):
        return built.binaries.get(architecture) or built.binaries.setdefault(
            architecture, Binary(json.dumps(encode_graph(built.graph)).encode(), "")
        )

    patch.setattr(Executable, "_compiled", compiled)
