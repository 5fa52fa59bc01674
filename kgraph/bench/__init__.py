"""Benchmarks: kgraph beside its peers. They need PyTorch, and most need a GPU."""
