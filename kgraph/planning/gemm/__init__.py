"""The GEMM problem, the kernels that could solve it, and the choice among them."""

from kgraph.planning.gemm.problem import Gemm, Mode, dense_storage, kernel_sizes, sum_dtype

__all__ = ["Gemm", "Mode", "dense_storage", "kernel_sizes", "sum_dtype"]
