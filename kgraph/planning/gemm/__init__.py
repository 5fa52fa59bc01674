"""The GEMM problem, the kernels that could solve it, and the choice among them."""

from kgraph.planning.gemm.problem import Gemm as Gemm
