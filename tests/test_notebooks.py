"""Each notebook runs, and shows what it was committed with."""

import os
import runpy
from pathlib import Path

import pytest
from drawings import needs_graphviz

nbformat = pytest.importorskip("nbformat", reason="needs the dev extra")
ROOT = Path(__file__).parents[1]
REFRESH = runpy.run_path(ROOT / "notebooks" / "refresh.py")


def kinds_of_output(notebook):
    """A picture that could not be drawn would fall back on plain text."""
    results = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    return [(sorted(data), data.get("text/html", "").count("<img")) for data in results]


@needs_graphviz
@pytest.mark.parametrize("path", REFRESH["NOTEBOOKS"], ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    committed = kinds_of_output(nbformat.read(path, 4))
    assert committed and kinds_of_output(REFRESH["executed"](path)) == committed
    assert path.stat().st_size < 200_000
