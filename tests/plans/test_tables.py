"""Calls on a GPU go by tables, which serve new sizes and new processes with no planner."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_gpu

import kgraph as kg
from kgraph import lang
from kgraph.api import attention_call
from kgraph.errors import ArgumentError, LimitError
from kgraph.graph.kernel import KernelGraph
from kgraph.plans import calling, tabulating
from kgraph.runtime import repeats, tables

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture
def graphs(launches, monkeypatch):
    """Those that have been made outside the simulator. Each plan and each program is one."""
    made, start, run = [], KernelGraph.__init__, simulated_gpu.SimulatedGpu.run

    def unwatched(*launch):
        count = len(made)
        run(*launch)
        del made[count:]

    monkeypatch.setattr(KernelGraph, "__init__", lambda graph, *rest: made.append(graph) or start(graph, *rest))
    monkeypatch.setattr(simulated_gpu.SimulatedGpu, "run", unwatched)
    return made


def normal(*shape, dtype=torch.float16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), atol=0.03, rtol=5e-3)


def attention(q, k, v, **options):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True, **options)


@pytest.mark.slow
def test_a_weight_matrix_serves_new_counts_of_tokens_with_no_graph(graphs):
    w, bias = normal(40, 72).T, normal(40)
    for number, shape in enumerate([(5,), (7,), (3, 2), (2, 1, 4)]):
        x = normal(*shape, 72)
        assert_close(kg.matmul(x, w, alpha=0.5, bias=bias), 0.5 * x.double() @ w.double() + bias)
        assert bool(graphs) == (number == 0)
        graphs.clear()
    for number, (batch, rows) in enumerate([(18, 20), (17, 20)]):
        x = normal(batch, rows + 1, 72)[:, 1:]  # its rows are not evenly spaced, so it stays a batch
        assert_close(kg.matmul(x, w), x.double() @ w.double())
        assert bool(graphs) == (number == 0)
        graphs.clear()


@pytest.mark.slow
def test_so_does_its_gradient_where_the_tokens_are_summed(graphs, launches):
    for number, tokens in enumerate((4000, 3970)):
        x, dy = normal(tokens, 16) / 8, normal(tokens, 24)
        graphs.clear(), launches.clear()
        assert_close(kg.matmul(x.T, dy), x.T.double() @ dy.double())
        assert bool(graphs) == (number == 0) and len(launches) == 2  # a split sum, and its finish


@pytest.mark.slow
def test_attention_and_its_gradients_serve_new_lengths_with_no_graph(graphs):
    for number, length in enumerate((68, 132)):
        inputs = [normal(1, length, heads, 32).transpose(1, 2) for heads in (2, 1, 1)]
        inputs, do = [x.requires_grad_() for x in inputs], normal(1, 2, length, 32)
        o = kg.attention(*inputs, causal=True, scale=0.25, deterministic=True)
        expected = attention(*inputs, is_causal=True, scale=0.25)
        for pair in zip(*([x, *torch.autograd.grad(x, inputs, do)] for x in (o, expected)), strict=True):
            assert_close(*pair)
        assert bool(graphs) == (number == 0)
        graphs.clear()


DOCUMENTS, SLOPES = torch.arange(80, dtype=torch.int32) // 32, torch.tensor([0.5, 0.125])
FEATURES = {
    "dropout and bias": lambda n: {"dropout": n / 400, "seed": n, "bias": normal(2, 1, n)},
    "alibi and mods": lambda n: {
        "alibi_slopes": SLOPES,
        "score_mod": lambda s, b, h, i, j: s + lang.captured(SLOPES)[h] * (i - j) / 64,
        "mask_mod": lambda b, h, i, j, ids=DOCUMENTS[:n]: lang.captured(ids)[i] == lang.captured(ids)[j],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_so_do_its_other_features_and_they_agree_with_a_plan(launches, monkeypatch, feature):
    def results(length):
        inputs = [normal(1, heads, length, 16).requires_grad_() for heads in (2, 1, 1)]
        o = kg.attention(*inputs, **FEATURES[feature](length))
        return o, *torch.autograd.grad(o, inputs, normal(1, 2, length, 16))

    results(80)
    with monkeypatch.context() as patch:
        patch.setattr(attention_call, "call_for", None)
        found = results(72)
    monkeypatch.setattr(torch.Tensor, "is_cuda", False)
    for pair in zip(found, results(72), strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_each_call_draws_its_own_seed_and_each_formula_has_its_own_table(launches):
    q = normal(1, 1, 8, 16)
    with torch.random.fork_rng():
        first, second, again = (
            (seed is None or torch.manual_seed(seed)) and kg.attention(q, q, q, dropout=0.5) for seed in (1, None, 1)
        )
    assert torch.equal(first, again) and not torch.equal(first, second)
    for factor in (0.5, 2.0):
        simulated_gpu.forget_everything()
        found = kg.attention(q, q, q, score_mod=lambda s, *_, factor=factor: s * factor)
        assert_close(found, attention(q, q, q, scale=factor / 4))


@pytest.mark.slow
def test_decoding_takes_more_splits_as_its_cache_grows(graphs):
    q, k, v = normal(1, 2, 1, 32), normal(1, 1, 900, 32), normal(1, 1, 900, 32).flip(2)
    for number, length in enumerate((770, 899, 780)):
        out, cache = torch.empty_like(q), (k[:, :, :length], v[:, :, :length])
        assert kg.attention(q, *cache, out=out) is out and out._version == 1
        assert_close(out, attention(q, *cache))
        assert bool(graphs) == (number == 0)
        graphs.clear()
    with pytest.raises(ArgumentError, match="axis 2 of v has length 779"):
        kg.attention(q, k[:, :, :780], v[:, :, :779], out=out)
    with pytest.raises(ArgumentError, match="o is written, and shares memory with q"):
        kg.attention(q, *cache, out=q)


@pytest.mark.slow
@pytest.mark.parametrize("lowest_address", [1, 2**64], ids=["repeated", "the long way"])
def test_packed_sequences_serve_new_lengths_with_no_graph(graphs, monkeypatch, lowest_address):
    monkeypatch.setattr(repeats, "LOWEST_USUAL_ADDRESS", lowest_address)
    for number, (lengths, said) in enumerate([((18, 51), 51), ((17, 50), 50), ((60, 3), 60), ((9, 62), 52)]):
        (q, k, v), ends = normal(sum(lengths) + 2, 3, 2, 32).unbind(1), torch.tensor([0, *lengths]).cumsum(0).int()
        o, lse = kg.attention_packed(q, k, v, ends, ends, said, said, return_lse=True)
        for part in map(slice, ends, ends[1:]):
            own = [x[part].transpose(0, 1).double() for x in (q, k, v)]
            assert_close(o[part], attention(*own).transpose(0, 1))
            assert_close(lse[:, part], (own[0] @ own[1].mT / 32**0.5).logsumexp(-1))
        assert lse.shape == (2, len(q)) and not o[-2:].any()  # those tokens are in no sequence
        assert number == 0 or not graphs
        graphs.clear()
    out = torch.full_like(o, 7)
    kg.attention_packed(q, k, v, ends, ends, said, said, return_lse=True, out=out)
    assert torch.equal(out[:-2], o[:-2]) and (out[-2:] == 7).all()
    with pytest.raises(ArgumentError, match="a length cannot be negative"):
        kg.attention_packed(q, k, v, ends, ends, -1, return_lse=True)
    with pytest.raises(ArgumentError, match="seqstart_k"):
        kg.attention_packed(q, k, v, ends, ends[:2], said, said, return_lse=True)


@pytest.mark.slow
def test_so_do_the_gradients_of_packed_sequences(graphs):
    for number, lengths in enumerate([(18, 51), (17, 50)]):
        qkv = [x.clone().requires_grad_() for x in normal(sum(lengths) + 2, 3, 2, 32).unbind(1)]
        ends = torch.tensor([0, *lengths]).cumsum(0).int()
        o, lse = kg.attention_packed(*qkv, ends, ends, 60, 60, return_lse=True)
        found, loss = torch.autograd.grad(o.sum() + lse[:, :-2].sum(), qkv), 0
        for part in map(slice, ends, ends[1:]):
            q, k, v = (x[part].transpose(0, 1).double() for x in qkv)
            loss += attention(q, k, v).sum() + (q @ k.mT / 32**0.5).logsumexp(-1).sum()
        for pair in zip(found, torch.autograd.grad(loss, qkv), strict=True):
            assert_close(*pair)
        assert bool(graphs) == (number == 0)
        graphs.clear()


@pytest.mark.slow
def test_and_so_does_a_prepared_mask(graphs):
    mask = kg.block_mask(lambda b, h, i, j: (j <= i) & (i - j < 9), normal(1, 1, 140, 32), 140)
    for number, length in enumerate((140, 132)):
        qkv = [x.clone().requires_grad_() for x in normal(3, 1, 1, length, 32)]
        o, seen = kg.attention(*qkv, mask_mod=mask), torch.ones(length, length).tril().triu(-8).bool()
        for pair in zip(
            *([x, *torch.autograd.grad(x.sum(), qkv)] for x in (o, attention(*qkv, attn_mask=seen))), strict=True
        ):
            assert_close(*pair)
        assert bool(graphs) == (number == 0)
        graphs.clear()
    with pytest.raises(ArgumentError, match="prepared for 140 queries, but this call has 141"):
        kg.attention(*normal(3, 1, 1, 141, 32), mask_mod=mask)


def test_sizes_that_are_planned_apart_share_a_table_if_their_kernels_are_the_same(launches, monkeypatch):
    made, table_of = [], tabulating.table_of
    monkeypatch.setattr(tabulating, "table_of", lambda call: made.append(call) or table_of(call))
    for batch in (2, 3, 5):
        a, b = normal(batch, 8, 16), normal(batch, 16, 8)
        assert_close(kg.matmul(a, b), a.double() @ b.double())
    assert len(made) == 1


@pytest.mark.slow
def test_a_convolution_serves_new_batches_and_images_with_no_graph(graphs):
    w = normal(8, 8, 1, 3).to(memory_format=torch.channels_last)
    for number, (batch, width) in enumerate([(18, 34), (17, 33), (19, 33)]):
        x = normal(batch, 8, 1, width).to(memory_format=torch.channels_last)
        assert_close(kg.conv2d(x, w, stride=2), F.conv2d(x.double(), w.double(), stride=2))
        assert bool(graphs) == (number == 0)
        graphs.clear()


@lang.kernel(x=lang.In("M N"), y=lang.Out("M N"), by=lang.Scalar(), shift=lang.Scalar("i32"))
def scaled(x, y, by, shift):
    i, j = lang.grid(x.shape[0], tile=4).along(0), lang.grid(x.shape[1], tile=32).along(1)
    y[i, j] = x[i, j] * by + shift


@lang.kernel(x=lang.In("M N"), total=lang.Accumulate("1 N"))
def add_rows(x, total):
    i, j = lang.grid(x.shape[0], tile=4).along(0), lang.grid(x.shape[1], tile=32).along(1)
    total.atomic_add((lang.Span(0, 1), j), x[i, j].sum(0))


@lang.plan(x=lang.In("M N"), by=lang.Scalar(), total=lang.Out("1 N"))
def column_sums(x, by, total):
    y = lang.buffer(x.shape, "f32")
    scaled(x, y, by, x.shape[0] - 1)
    lang.clear(total)
    add_rows(y, total)


def test_a_plan_of_your_own_has_a_table_for_each_kind_of_array(graphs, monkeypatch):
    plan, made, table_of = kg.plan(column_sums), [], calling.table_of
    monkeypatch.setattr(calling, "table_of", lambda call: made.append(call) or table_of(call))
    wide = normal(9, 48, dtype=torch.float32)
    for x, count in ((wide, 1), (wide[:5, :36], 1), (wide[:1], 1), (wide[:, 1:8], 2), (wide[:0], 3), (wide[2:], 3)):
        assert_close(plan(x, 0.5), (0.5 * x + len(x) - 1).sum(0, keepdim=True))
        assert len(made) == count
    assert plan(wide[:1].abs(), 1e300).isposinf().all()  # which f32 cannot hold
    with pytest.raises(ArgumentError, match="axis 1 of total has length 44"):
        plan(wide, 1.0, torch.empty(1, 44))
    with pytest.raises(ArgumentError, match="workspace is written, and shares memory with x"):
        plan(wide[:1], 1.0, workspace=wide)
    with pytest.raises(LimitError, match="would need a grid"):
        kg.plan(add_rows)(torch.zeros(1, 1).expand(2**22, 2**22))


@pytest.mark.slow
def test_a_damaged_foreign_or_lost_entry_is_made_again(graphs, launches, monkeypatch, tmp_path):
    monkeypatch.setenv("KGRAPH_CACHE_DIR", str(tmp_path))
    a, b = normal(8, 16), normal(16, 8)

    def plans_again():
        simulated_gpu.forget_everything()
        monkeypatch.setattr(tables, "_binaries", {})
        graphs.clear()
        assert_close(kg.matmul(a, b), a.double() @ b.double())
        return bool(graphs)

    assert plans_again() and not plans_again()
    (table,), (code,) = tmp_path.glob("*.tables"), tmp_path.glob("*.code")
    kg.matmul(normal(8, 24), normal(24, 8))
    (foreign,) = set(tmp_path.glob("*.tables")) - {table}
    for path, content in (
        (table, table.read_bytes()[:-9]),
        (table, foreign.read_bytes()),
        (code, code.read_bytes().replace(b"f16", b"f32")),
    ):
        path.write_bytes(content)
        assert plans_again() and not plans_again()
    code.unlink()
    assert plans_again() and not plans_again()


_FIRST_CALLS = """
import sys, pytest, torch, simulated_gpu, kgraph as kg
launches = simulated_gpu.install(patch := pytest.MonkeyPatch(), torch, simulated_gpu.IdleGpu)
if (length := int(sys.argv[1])) == 24:
    simulated_gpu.compile_to_graphs(patch)
x = torch.zeros(1, 2, length, 32, dtype=torch.float16, requires_grad=True)
kg.matmul(x.detach(), x.new_zeros(32, 32))
kg.attention(x, x, x).sum().backward()
print(len(launches), *sorted({"sympy", "networkx", "ml_dtypes", "torch._dynamo"} & sys.modules.keys()))
"""


@pytest.mark.slow
def test_a_new_process_imports_no_planner_for_a_size_that_its_cache_serves(tmp_path):
    def run(length):
        paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        settings = os.environ | {"KGRAPH_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
        command = [sys.executable, "-c", _FIRST_CALLS, str(length)]
        return subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True).stdout.split()

    launches, *imported = run(24)
    assert "sympy" in imported and run(20) == [launches]


def test_a_scalar_of_zero_keeps_its_sign(launches):
    @lang.kernel(x=lang.In("N"), s=lang.Scalar(), y=lang.Out("N"))
    def divided(x, s, y):
        i = lang.grid(x.shape[0], tile=128)
        y[i] = x[i] / s

    plan, x, y = kg.plan(divided), torch.ones(8), torch.empty(8)
    for s in (0.0, -0.0, 0.0):
        assert plan(x, s).equal(x / s) and plan(x, s, y).equal(x / s)
