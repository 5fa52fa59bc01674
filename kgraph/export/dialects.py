"""What differs between CUDA's host code and HIP's."""

from __future__ import annotations

import re
from importlib import resources
from typing import NamedTuple

from kgraph.targets.records import Target


class Dialect(NamedTuple):
    prefix: str  # of the runtime's names
    toolkit: str  # what to install, to build a file
    suffix: str
    header: str
    dynamic_shared: bool  # a launch says how much shared memory the kernel has
    renamed: dict[str, str]

    def support(self, name: str) -> str:
        """One of this package's C++ files, in which the runtime's names start with `gpu`."""
        text = resources.files("kgraph.export").joinpath(f"{name}.inc").read_text()
        return re.sub(r"\bgpu([A-Z]\w+)", lambda match: self.prefix + self.renamed.get(match[1], match[1]), text)


_HIP_NAMES = {"DevAttrMultiProcessorCount": "DeviceAttributeMultiprocessorCount"}
DIALECTS = {
    "cuda": Dialect("cuda", "the CUDA Toolkit", ".cu", "cuda_runtime.h", True, {}),
    "hip": Dialect("hip", "ROCm", ".hip", "hip/hip_runtime.h", False, _HIP_NAMES),
}


def build_command(target: Target, file: str) -> str:
    architecture = target.architecture
    if target.language == "hip":
        return f"hipcc -std=c++17 -O3 --offload-arch={architecture} {'-x hip ' * (not file.endswith('.hip'))}{file}"
    # -arch also makes PTX for later chips, which a chip's own instructions would not compile to.
    own = f"-gencode arch={architecture.replace('sm_', 'compute_')},code={architecture}"
    flag = f"-arch={architecture}" if architecture[-1].isdigit() else own
    return f"nvcc -std=c++17 -O3 {flag} {'-x cu ' * (not file.endswith('.cu'))}{file}"
