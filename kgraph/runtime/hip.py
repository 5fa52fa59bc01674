"""AMD's GPUs, through HIP's runtime."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from kgraph.errors import ArgumentError, ToolError
from kgraph.runtime import libamdhip
from kgraph.runtime.device import Device, Launch, Place
from kgraph.runtime.libamdhip import hip, result_of
from kgraph.targets import TARGETS
from kgraph.targets.records import Target


class HipDevice(Device):
    VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

    def __init__(self, ordinal: int) -> None:
        if not (count := self.count()):
            raise ToolError(
                f"HIP {self.version()} sees no GPU; it needs the amdgpu driver, and access to /dev/kfd and /dev/dri"
            )
        if libamdhip.version() < libamdhip.OLDEST:
            raise ToolError(f"{libamdhip.NEEDED}, but this is HIP {self.version()}")
        if ordinal >= count:
            raise ToolError(f"HIP {self.version()} sees {count} GPU(s), so there is no GPU {ordinal}")
        properties = result_of(hip().hipGetDeviceProperties, ordinal)
        self.architecture = properties.gcnArchName.decode().partition(":")[0]  # features follow: gfx942:sramecc+:xnack-
        self.place, self.name = Place("hip", ordinal), properties.name.decode() or self.architecture
        self.multiprocessors, self.shared_bytes = properties.multiProcessorCount, properties.sharedMemPerBlock
        self.memory_bytes = properties.totalGlobalMem
        self._code: list[bytes] = []

    @staticmethod
    def version() -> str:
        return f"{'.'.join(map(str, libamdhip.version()))} ({hip()._name})"

    @staticmethod
    def count() -> int:
        return result_of(hip().hipGetDeviceCount)

    @property
    def target(self) -> str:
        for target in filter(self.runs, TARGETS.values()):
            return target.name
        known = ", ".join(name for name, target in TARGETS.items() if target.language == "hip")
        raise ArgumentError(f"kgraph runs on AMD's {known}, and {self.name} is {self.architecture}")

    def runs(self, target: Target) -> bool:
        return target.architecture == self.architecture

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before = result_of(hip().hipGetDevice)
        hip().hipSetDevice(self.place.ordinal)
        try:
            yield
        finally:
            hip().hipSetDevice(before)

    def load(self, code: bytes, entry: str, shared_bytes: int) -> Any:
        self._code.append(code)  # the runtime keeps a pointer to it
        with self.current():
            return result_of(hip().hipModuleGetFunction, result_of(hip().hipModuleLoadData, code), entry.encode())

    def launcher(self, function: Any, threads: int, shared_bytes: int, early: bool) -> Launch:
        start, get_device, ordinal = hip().hipModuleLaunchKernel, hip().hipGetDevice, self.place.ordinal
        workgroup = (threads, 1, 1, 0)  # the kernel declares its LDS, so the launch adds none

        def launch(table: Any, grid: Sequence[int], stream: int) -> None:
            get_device(current := ctypes.c_int())
            if current.value == ordinal:
                start(function, *grid, *workgroup, stream, table, None)
                return
            with self.current():
                start(function, *grid, *workgroup, stream, table, None)

        return launch

    def synchronize(self, stream: int | None = None) -> None:
        with self.current():
            if stream is None:
                hip().hipDeviceSynchronize()
            else:
                hip().hipStreamSynchronize(stream)

    def allocate(self, size: int) -> int:
        return result_of(hip().hipMalloc, size)

    def free(self, address: int) -> None:
        with contextlib.suppress(ToolError):
            hip().hipFree(address)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        hip().hipMemsetD8Async(address, byte, size, stream)

    def upload(self, dest: int, source: int, size: int) -> None:
        hip().hipMemcpyHtoD(dest, source, size)

    def download(self, dest: int, source: int, size: int) -> None:
        hip().hipMemcpyDtoH(dest, source, size)

    def copy(self, dest: int, source: int, size: int) -> None:
        hip().hipMemcpyDtoD(dest, source, size)

    def create_event(self) -> Any:
        return result_of(hip().hipEventCreate)

    def record(self, event: Any, stream: int) -> None:
        hip().hipEventRecord(event, stream)

    def seconds_between(self, start: Any, end: Any) -> float:
        return result_of(hip().hipEventElapsedTime, start, end) / 1e3

    def destroy_event(self, event: Any) -> None:
        hip().hipEventDestroy(event)
