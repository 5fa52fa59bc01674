"""Selection libraries: trees that choose a solution for a GEMM and a GPU. Their kinds and rules follow Tensile."""

from kgraph.planning.selection import predicates
from kgraph.planning.selection.explanation import Explanation
from kgraph.planning.selection.libraries import (
    FreeSize,
    HardwareRows,
    Library,
    Master,
    ProblemMap,
    ProblemRows,
    Single,
)
from kgraph.planning.selection.query import Hardware, operation_identifier
from kgraph.planning.selection.solution import Row, Solution
from kgraph.planning.selection.tables import MatchingTable
from kgraph.planning.selection.tensile.load import load_tensile

__all__ = [
    "Explanation",
    "FreeSize",
    "Hardware",
    "HardwareRows",
    "Library",
    "Master",
    "MatchingTable",
    "ProblemMap",
    "ProblemRows",
    "Row",
    "Single",
    "Solution",
    "load_tensile",
    "operation_identifier",
    "predicates",
]
