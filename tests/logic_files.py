"""Small library-logic files."""

import yaml

import kgraph as kg
from kgraph.planning import selection

GPU = selection.Hardware("gfx90a", 104)
TILE = {"MacroTile0": 64, "MacroTile1": 32, "DepthU": 16}


def logic(solutions=({},), rows=None, hardware="gfx90a", tail=(), **problem_type):
    """The list form, for f32 with no transposes. `tail` is the items from 10 on."""
    kind = {"DataType": 0, "TransposeA": 0, "TransposeB": 0} | problem_type
    listed = [{"SolutionNameMin": f"s{n}", "SolutionIndex": 7} | TILE | fields for n, fields in enumerate(solutions)]
    rows = [[[64, 64, 1, 64], [0, 1.5]]] if rows is None else rows
    head = [{"MinimumRequiredVersion": "4.33.0"}, "schedule", hardware, ["Device 0"]]
    return [*head, kind, listed, [2, 3, 0, 1], rows, None, None, *tail]


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(document, default_flow_style=None))
    return path


def gemm(m=64, n=64, k=64, trans="NN", dtype="f32", **fields):
    return kg.Gemm.from_blas(*trans, m, n, k, dtype=dtype, **fields)
