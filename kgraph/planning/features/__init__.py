"""Features for ranking GEMM kernels. They follow Composable Kernel's GEMM heuristics."""

from kgraph.planning.features.benchmarks import read_ck_benchmarks
from kgraph.planning.features.engine import GemmFeatureEngine

__all__ = ["GemmFeatureEngine", "read_ck_benchmarks"]
