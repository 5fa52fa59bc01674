"""Kernel graphs, and the kinds of node and edge that they are made of."""

from kgraph.graph import dims, edges, ops

__all__ = ["dims", "edges", "ops"]
