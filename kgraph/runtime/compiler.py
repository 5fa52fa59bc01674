"""NVRTC, behind a disk cache that processes can share. It needs no GPU."""

from __future__ import annotations

import hashlib
import re
from types import ModuleType
from typing import Any, NamedTuple

from kgraph.errors import ToolError, require
from kgraph.files import read_cached, write_cached

CUDA_EXTRA = "'kgraph-toolkit[cuda]'"
_CACHE_FORMAT = 1
_OPTIONS = (
    "--ptxas-options=-v",  # puts registers and spills in the log
    "--no-cache",  # a hit in the driver's own cache would leave that log empty
    "--diag-suppress=177,549,550",  # unused and unset variables
)


class Binary(NamedTuple):
    code: bytes
    log: str

    @property
    def registers(self) -> int:
        """For each thread, at launch."""
        return self._figure(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        """What a thread keeps in local memory: spilled registers, and arrays that did not stay in registers."""
        return max(self._figure(r"(\d+) bytes spill stores"), self._figure(r"(\d+) bytes stack frame"))

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)))


def compile_cuda(source: str, architecture: str) -> Binary:
    nvrtc = require("cuda.bindings.nvrtc", "compiling CUDA", CUDA_EXTRA)
    try:
        _, *version = nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings load the library on first use, and raise their own kinds of error
        raise ToolError(f"compiling CUDA needs the NVRTC library: pip install {CUDA_EXTRA}") from error
    options = [f"-arch={architecture}", *_OPTIONS]
    key = hashlib.sha256(repr((_CACHE_FORMAT, version, options, source)).encode()).hexdigest()
    name = f"{key}.kernel"
    if stored := read_cached(name):
        log, _, code = stored.partition(b"\0")
        return Binary(code, log.decode())
    binary = _run_nvrtc(nvrtc, source, options)
    write_cached(name, binary.log.encode() + b"\0" + binary.code)
    return binary


def _run_nvrtc(nvrtc: ModuleType, source: str, options: list[str]) -> Binary:
    def fetch(program: Any, what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch(program, "ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if int(status):
            raise ToolError(f"NVRTC could not compile the kernel:\n{log}")
        return Binary(fetch(program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
