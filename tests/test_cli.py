import json
import subprocess
import sys

import numpy as np
import programs
import pytest

import kgraph as kg


def kgraph(*arguments):
    return subprocess.run([sys.executable, "-m", "kgraph", *map(str, arguments)], capture_output=True, text=True)


def test_gemm_runs_checks_and_writes_its_files(tmp_path):
    source, picture = tmp_path / "gemm.cu", tmp_path / "gemm.dot"
    done = kgraph(
        "gemm", 100, 72, 40, "--layout", "crc", "--batch", 2, "--json", "--source", source, "--picture", picture
    )
    run = json.loads(done.stdout)["run"]
    assert done.returncode == 0 and run["correct"] and 0 < run["relative_error"] < 4e-3
    assert "wgmma" in source.read_text() and "Multiply" in picture.read_text()


@pytest.mark.parametrize("arguments", [(0, 3, 5), (3, 5, 0, "--dtype", "float32")])
def test_empty_problems(arguments):
    assert "correct" in kgraph("gemm", *arguments).stdout


def test_any_size_can_be_planned():
    assert "tile 128 x 256 x 64" in kgraph("gemm", 10**6, 10**6, 10**6, "--no-run").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gemm", 8, 8, 8, "--dtype", "int4"), "unsupported dtype"),
        (("gemm", 10**6, 10**6, 10**6), "--no-run"),
        (("gemm", 8, 8, 8, "--tile", 128, 256, 512), "shared memory"),
        (("bench", "everything"), "choose from"),
    ],
)
def test_errors_are_messages(arguments, message):
    done = kgraph(*arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_help_loads_nothing_heavy():
    code = "import sys, kgraph.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sympy", "numpy", "networkx", "torch", "cuda"} & set(loaded)


@pytest.mark.parametrize(
    "options", [("--causal",), ("--kv-heads", 1, "--kv-length", 90, "--window", 20, 3, "--num-splits", 2)]
)
def test_attention_prints_its_plan_and_runs_it(options):
    done = kgraph("attention", 1, 2, 70, 64, *options)
    assert done.returncode == 0 and "runner-up" in done.stdout and "correct" in done.stdout


def test_a_saved_plan_is_checked_analysed_and_emitted(tmp_path):
    saved = tmp_path / "gemm.json"
    kgraph("gemm", 4096, 4096, 4096, "--tile", 64, 64, 64, "--no-run", "--save", saved)
    assert "no race" in kgraph("check", saved).stdout
    (report,) = json.loads(kgraph("analyze", saved, "--size", "K=64", "--json").stdout)
    assert report["totals"]["flops"] == 2 * 4096 * 4096 * 64
    assert "cudaError_t launch(const void* a, const void* b, void* out" in kgraph("emit", saved).stdout


def test_check_names_the_pass_and_fails(tmp_path):
    graph, pipeline, x = tmp_path / "graph.json", tmp_path / "pipeline.json", tmp_path / "x.npy"
    kg.save(programs.transpose(), graph)
    kg.save(kg.passes.default_pipeline().without("insert_barriers"), pipeline)
    np.save(x, np.ones((8, 16)))
    assert "M=8, N=16" in kgraph("check", graph, "--input", f"x={x}").stdout
    done = kgraph("check", graph, "--pipeline", pipeline)
    assert done.returncode == 1 and "lower_to_threads() adds a fault" in done.stdout and "race" in done.stdout
    assert "as --pipeline" in kgraph("check", pipeline).stderr
