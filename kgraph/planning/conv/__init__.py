"""Convolution as implicit GEMM. Its kernel ids, command lines and databases are MIOpen's."""

from kgraph.planning.conv.databases import Database, database_key
from kgraph.planning.conv.driver_lines import read_driver_lines
from kgraph.planning.conv.problem import Conv, Direction, Layout
from kgraph.planning.conv.registry import Kernel, Registry

__all__ = ["Conv", "Database", "Direction", "Kernel", "Layout", "Registry", "database_key", "read_driver_lines"]
