"""A repeated call on plain tensors takes one look-up. Whatever could change its result must change its key."""

import pytest
import simulated_gpu

import kgraph as kg
from kgraph import lang
from kgraph.graph import ops
from kgraph.runtime import arrays, repeats
from kgraph.transforms.editing import update_op

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("short_way")


@pytest.fixture
def shortly(monkeypatch):
    """Calls a function, which fails if it goes the long way."""

    def call(function, *args, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(arrays.Torch, "describe", None)
            return function(*args, **keywords)

    return call


def draw(*shape):
    return torch.randn(shape).half()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=0.03, rtol=5e-3)


@lang.kernel(y=lang.Out("N"), x=lang.In("N"), scale=lang.Scalar(), total=lang.Accumulate("1"))
def scaled(y, x, scale, total):
    i = lang.grid(x.shape[0], tile=32)
    y[i] = value = x[i] * scale
    total.atomic_add(lang.Span(0, 1), value.sum(1))


def test_a_users_kernel_follows_its_scalars_its_strides_and_its_edits(shortly):
    plan = kg.plan(scaled)
    function = kg.torch_op(plan, lambda grads, x, scale: (grads[0] + grads[1]) * scale)
    memory = torch.randn(80)
    for x, scale in ((memory[:40], 2.0), (memory[40:], 2.0), (memory[:40], 3), (memory[::2], 3), (memory[1:41], 3)):
        for call in (plan, function):
            assert_close(shortly(call, x, scale), (x * scale, x.sum(0, keepdim=True) * scale))
    y, total = shortly(function, x := memory[:40].requires_grad_(), 2.0)
    assert_close(torch.autograd.grad(y.sum() + total, x)[0], torch.full_like(x, 4))
    graph = plan.stages[0].graph
    for op in graph.control.find(ops.Assign):
        if (old := graph.control[op].expression).op == "mul":
            update_op(graph, op, expression=-old)
    assert_close(plan(x.detach(), 2.0)[0], -2 * x)


def test_what_is_more_than_its_memory_goes_the_long_way(shortly):
    plan, x = kg.plan(scaled), torch.randn(40, dtype=torch.complex64)
    shortly(plan, x.imag, 1.0)
    assert_close(plan(x.conj().imag, 1.0)[0], -x.imag)
    (freed := torch.randn(80)[1::2]).untyped_storage().resize_(0)
    for bad, message in ((x.imag.requires_grad_(), "requires a gradient"), (torch.ones(40).to_sparse(), "dense")):
        with pytest.raises(kg.KGraphError, match=message):
            plan(bad, 1.0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kg.KGraphError, match="has no memory"):
        patch.setattr(repeats, "LOWEST_USUAL_ADDRESS", 1024)
        plan(freed, 1.0)
    with pytest.raises(kg.KGraphError, match="scale must be a number"):
        plan(x.real.detach(), "2")


@pytest.mark.slow
def test_a_product_with_its_terms_and_gradients(shortly):
    a, w, c, bias = draw(16, 16), draw(16, 16), draw(16, 16), draw(16)
    for b, alpha in ((a, 0.5), (w, 0.5), (w, -1)):  # the first gives one tensor for two
        found = shortly(kg.matmul, a, b.T, alpha=alpha, beta=2, c=c, bias=bias)
        assert_close(found, alpha * a @ b.T + 2 * c + bias)
    inputs = a.requires_grad_(), w.requires_grad_()
    gradients = shortly(torch.autograd.grad, shortly(kg.matmul, a, w.T), inputs, c)
    assert_close(gradients, (c @ w, c.T @ a))
    assert all(x.is_contiguous() for x in gradients)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert_close(kg.matmul(a.float(), w.float().T), a @ w.T)


@pytest.mark.slow
def test_attention_and_its_gradients_keep_the_layout_of_a_projection(shortly):
    q, k, v, do = (draw(1, 9, 2, 16).transpose(1, 2).requires_grad_() for _ in range(4))
    found, expected = (
        shortly(kg.attention, q, k, v, causal=True),
        F.scaled_dot_product_attention(q, k, v, None, 0, True),
    )
    gradients = shortly(torch.autograd.grad, found, (q, k, v), do)
    assert_close((found, *gradients), (expected, *torch.autograd.grad(expected, (q, k, v), do)))
    assert {x.stride()[1:] for x in (found, *gradients)} == {q.stride()[1:]}
    _, lse = kg.attention(q, k.detach(), v.detach(), return_lse=True)  # o has no gradient, and k and v want none
    assert_close(*(torch.autograd.grad(x.sum(), q) for x in (lse, (q @ k.mT / 4).logsumexp(-1))))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["short", "long", "with maps that will not move"])
def test_arguments_that_are_written_over_keep_nothing_of_an_earlier_call(monkeypatch, way):
    if way == "long":
        monkeypatch.setattr(repeats, "LOWEST_USUAL_ADDRESS", 2**64)
    elif way != "short":
        monkeypatch.setattr(simulated_gpu.MapAsText, "move", lambda *_: False)
    cases = [(draw(16, 256), draw(256, 64) / 8, alpha) for alpha in (2.0, 2.0, 2.0, 2.0, -1.0, 2.0)]
    cases += cases[:2]
    results = [kg.matmul(a, b, alpha, split_k=2) for a, b, alpha in cases]  # it has tensor maps and a workspace
    assert_close(results, [alpha * a @ b for a, b, alpha in cases])


@pytest.mark.slow
def test_a_convolution(shortly):
    x, w, bias = draw(2, 8, 6), draw(8, 8, 3), draw(8)
    assert_close(shortly(kg.conv1d, x, w, padding="same", bias=bias), F.conv1d(x, w, bias, padding="same"))


def test_a_lowered_graph_names_the_axis_that_must_be_contiguous():
    @lang.kernel(x=lang.In("M N", "f16"), y=lang.Out("M N", "f16"))
    def copy(x, y):
        i, j = lang.grid(x.shape[0], tile=16), lang.grid(x.shape[1], tile=64)
        y[i, j] = x[i, j]

    with pytest.raises(kg.KGraphError, match="axis 1 of x is contiguous"):
        kg.plan(kg.plan(copy).stages[0].graph)(draw(64, 64).T)
