"""GPU memory and timing through the driver alone, so that the command line needs no array library."""

from __future__ import annotations

import copy
import statistics
import weakref
from collections.abc import Callable

import numpy as np

from kgraph.runtime.driver import checked, cuda, device

_SCRATCH_BYTES, _HEAD_START = 256 << 20, 40


class DeviceArray:
    """A copy, on GPU 0, of a NumPy array that has no gaps."""

    def __init__(self, host: np.ndarray, upload: bool = True) -> None:
        self.host = host
        with device(0).current():
            self.address = int(checked(cuda().cuMemAlloc(max(host.nbytes, 1))))
            weakref.finalize(self, cuda().cuMemFree, self.address)
            if upload:
                checked(cuda().cuMemcpyHtoD(self.address, host.ctypes.data, host.nbytes))

    def part(self, view: np.ndarray) -> DeviceArray:
        """The GPU memory that corresponds to a view of `host`. It keeps the whole alive."""
        part = copy.copy(self)
        vars(part).update(host=view, address=self.address + view.ctypes.data - self.host.ctypes.data, whole=self)
        return part

    def copy_back(self) -> None:
        with device(0).current():
            checked(cuda().cuMemcpyDtoH(self.host.ctypes.data, self.address, self.host.nbytes))


def median_seconds(call: Callable[[], object], bursts: int = 5, burst: int = 10) -> float:
    """The GPU time of a call that works on the default stream, when calls follow each other."""
    driver, samples = cuda(), []
    scratch = DeviceArray(np.empty(_SCRATCH_BYTES, np.uint8), upload=False)
    with device(0).current():
        start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
        for _ in range(bursts):
            for _ in range(_HEAD_START):  # keeps the GPU busy while the host queues the burst
                device(0).clear(scratch.address, _SCRATCH_BYTES, 0)
            call()
            checked(driver.cuEventRecord(start, 0))
            for _ in range(burst):
                call()
            checked(driver.cuEventRecord(end, 0))
            checked(driver.cuEventSynchronize(end))
            samples.append(checked(driver.cuEventElapsedTime(start, end)) / 1e3 / burst)
        for event in (start, end):
            driver.cuEventDestroy(event)
    return statistics.median(samples)
