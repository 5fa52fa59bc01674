"""The registry of attention kernels."""

from __future__ import annotations

import json
from collections import Counter

from kgraph.planning import registry
from kgraph.planning.fmha.kernels import Kernel
from kgraph.planning.fmha.problem import Problem


class Registry(registry.Registry[Kernel]):
    """Attention kernels, by identifier."""

    def candidates(self, problem: Problem) -> list[Kernel]:
        """The kernels to consider for one stage. A subclass may make them on demand."""
        return self.get_all()

    def filter_by_arch(self, arch: str) -> int:
        """Remove the kernels for other architectures, and say how many that was."""
        return self._keep(lambda kernel: kernel.key.gfx_arch in ("", arch))

    def filter_by_receipt(self, receipt: int) -> int:
        """Remove the kernels of other build sets, and say how many that was."""
        return self._keep(lambda kernel: kernel.key.signature.receipt < 0 or kernel.key.signature.receipt == receipt)

    def available_receipts(self) -> list[int]:
        """The build sets that its kernels belong to."""
        return sorted({kernel.key.signature.receipt for kernel in self if kernel.key.signature.receipt >= 0})

    def to_json(self, statistics: bool = True) -> str:
        """A listing, for people and other tools. kgraph does not read it back."""
        kernels = [
            {
                "name": kernel.name,
                "identifier": kernel.identifier,
                "family": kernel.key.signature.family,
                "data_type": kernel.key.signature.data_type,
                "pipeline": kernel.key.algorithm.pipeline,
                "arch": kernel.key.gfx_arch,
            }
            for kernel in self
        ]
        counts = {
            f"by_{name}": Counter(kernel[name] for kernel in kernels) for name in ("family", "data_type", "pipeline")
        }
        listing = {"version": 1, "name": self.name, "kernel_count": len(kernels)}
        return json.dumps(listing | ({"statistics": counts} if statistics else {}) | {"kernels": kernels}, indent=2)
