"""kgraph's kernels as PyTorch's custom operators. This is imported only for a call that needs one."""
