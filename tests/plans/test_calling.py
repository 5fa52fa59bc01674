"""However a call on plain tensors is spelled, it takes the short way; and that way refuses what the long one does."""

import pytest
import sympy

import kgraph as kg
from kgraph import lang
from kgraph.errors import ArgumentError
from kgraph.runtime import calls

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("short_way")


@pytest.fixture
def no_long_way(monkeypatch):
    monkeypatch.setattr(calls.Call, "__call__", lambda *_: pytest.fail("the call went the long way"))


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def spans(x):
    return lang.grid(x.shape[0], tile=4), lang.grid(x.shape[1], tile=32)


@lang.kernel(a=lang.In("M N"), less=lang.Out("M N"), by=lang.Scalar(), b=lang.In("M N"), more=lang.Out("M N"))
def apart(a, less, by, b, more):
    i, j = spans(a)
    less[i, j], more[i, j] = a[i, j] - by * b[i, j], a[i, j] + by


@lang.kernel(x=lang.InOut("M N"), total=lang.Accumulate("1 N"))
def halve_and_sum(x, total):
    i, j = spans(x)
    total.atomic_add((lang.Span(0, 1), j), x[i, j].sum(0))
    x[i, j] = x[i, j] * 0.5


SPELLINGS = {
    "in order": lambda f, a, by, b: f(a, by, b),
    "by name": lambda f, a, by, b: f(b=b, by=by, a=a),
    "both": lambda f, a, by, b: f(a, b, by=by),
    "with sizes": lambda f, a, by, b: f(a, by, b=b, sizes={"N": a.shape[1], sympy.Symbol("M"): len(a)}),
    "with one output": lambda f, a, by, b: f(a, by, b, more=torch.empty_like(a)),
    "with both outputs": lambda f, a, by, b: f(a, torch.empty_like(b), by, b, torch.empty(a.shape[::-1]).T),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_plan_serves_each_spelling_at_new_sizes_and_in_new_layouts(no_long_way, spelling):
    plan, x, y = kg.plan(apart), normal(9, 48), normal(48, 9).T
    for rows, columns, by in ((9, 48, 2.0), (5, 48, 3), (5, 48, 0.5), (1, 36, True), (7, 7, -1.0), (9, 48, 2.0)):
        a, b = x[-rows:, -columns:], y[:rows, :columns]
        for pair in (a, b), (b, a):
            expected = pair[0] - by * pair[1], pair[0] + by
            torch.testing.assert_close(SPELLINGS[spelling](plan, pair[0], by, pair[1]), expected)


def test_an_operator_has_its_gradient_by_name_and_by_order(no_long_way):
    op = kg.torch_op(apart, lambda grads, a, by, b: (grads[0] + grads[1], -by * grads[0]))
    for rows, call in ((5, lambda a, b: op(a, 3.0, b)), (6, lambda a, b: op(b=b, a=a, by=3.0))):
        a, b = normal(rows, 8).requires_grad_(), normal(8, rows).T.requires_grad_()
        less, more = call(a, b)
        found = torch.autograd.grad((less * more).sum(), (a, b))
        torch.testing.assert_close(found, torch.autograd.grad(((a - 3 * b) * (a + 3)).sum(), (a, b)))
    with pytest.raises(ArgumentError, match="takes just those inputs"):
        op(a, 3.0, more=b)


def test_a_scalar_may_be_a_size_and_a_captured_tensor_is_read_afresh(no_long_way):
    table = normal(64)

    @lang.kernel(x=lang.In("1"), n=lang.Scalar("i32"), y=lang.InOut("64"))
    def first(x, n, y):
        i = lang.grid(n, tile=8)
        y[i] = lang.captured(table)[i] + x[0]

    plan, x = kg.plan(first), normal(1)
    for n in (40, 8, 40):
        torch.testing.assert_close(plan(x, n, torch.zeros(64)), F.pad(table[:n] + x, (0, 64 - n)))
        table += 1


def test_a_kernel_that_writes_nothing_is_launched_once(launches):
    @lang.kernel(x=lang.In("4"))
    def shown(x):
        lang.print("sum", x[:].sum(1))

    launches.clear()
    assert kg.plan(shown)(normal(4)) == () and len(launches) == 1


def test_an_update_is_seen_by_autograd_and_an_operator_makes_none(no_long_way):
    plan, op = kg.plan(halve_and_sum), kg.torch_op(halve_and_sum)
    for rows in (5, 5, 6):
        x, total = normal(rows, 8), torch.ones(1, 8)
        expected = x / 2, x.sum(0, keepdim=True)
        torch.testing.assert_close(op(x), expected)
        found = plan(x, total)
        assert found[0] is x and found[1] is total and (x._version, total._version) == (1, 1)
        torch.testing.assert_close((x, total - 1), expected)


def test_what_is_refused_is_refused_at_a_size_that_has_been_served():
    plan, (a, b, c, d), wide = kg.plan(apart), normal(4, 6, 8).clone(), normal(6, 16)
    with torch.inference_mode():
        plan(a, made_there := c.clone(), 1.0, b, d)
    plan(a, c, 1.0, b, d)
    plan(wide[:, :8], wide[:, 8:], 1.0, b, d)  # their rows alternate, and share nothing
    torch.testing.assert_close(wide[:, 8:], wide[:, :8] - b)
    kept = [x.clone() for x in (a, b, c, d, wide, made_there)]
    for arguments, cause in (
        ((a, a, 1.0, b, d), "less is written, and shares memory with a"),
        ((a, c, 1.0, b, c), "shares memory with more"),
        ((wide[:, :8], wide[:, 4:12], 1.0, b, d), "shares memory with a"),
        ((wide[:, 4:12], wide[:, :8], 1.0, b, d), "shares memory with a"),
        ((a, c[:1].expand(6, 8), 1.0, b, d), "cannot be a broadcast view"),
        ((a, made_there, 1.0, b, d), "inference tensor"),
        ((a, c.detach().requires_grad_(), 1.0, b, d), "requires a gradient"),
        ((a, c, "1", b, d), "by must be a number"),
        ((a, c, b, 1.0, d), "by cannot be an array"),
        ((a, c, 1.0, None, d), "missing b"),
        ((a, c[:5], 1.0, b, d), "axis 0 of less has length 5"),
        ((a.double(), c, 1.0, b, d), "f64"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            plan(*arguments)
    plan(a, 1.0, b, sizes={"M": 6})
    for sizes, cause in (({"M": 5}, "length 6"), ({"M": 6.0}, "an int"), ([], "must be a dict")):
        with pytest.raises(ArgumentError, match=cause):
            plan(a, 1.0, b, sizes=sizes)
    assert all(map(torch.equal, kept, (a, b, c, d, wide, made_there)))


def test_a_tensor_is_cleared_but_not_its_gaps():
    @lang.plan(x=lang.InOut("M N"), total=lang.Out("1 N"))
    def column_sums(x, total):
        lang.clear(total)
        halve_and_sum(x, total)

    plan = kg.plan(column_sums)
    for step, memory in [(step, torch.ones(1, 8 * step)) for step in (1, 2) * 4]:
        expected = memory.clone()
        expected[:, ::step] = normal(5, 8).sum(0)
        plan(normal(5, 8), memory[:, ::step])
        torch.testing.assert_close(memory, expected)


def half(*shape):
    return normal(*shape, dtype=torch.float16)


@pytest.mark.slow
def test_the_one_call_functions_take_out_on_the_short_way(no_long_way):
    a, b, c, q, x, w = half(2, 5, 16), half(16, 8), half(2, 5, 8), half(1, 2, 8, 16), half(1, 8, 1, 6), half(8, 8, 1, 3)
    attended = F.scaled_dot_product_attention(*[q.float()] * 3)
    tokens, ends = q[0].transpose(0, 1), torch.tensor([0, 8], dtype=torch.int32)
    for call, expected in (
        (lambda out: kg.matmul(a, b, out=out), a.float() @ b.float()),
        (lambda out: kg.matmul(a, b, beta=2, c=out, out=out), a.float() @ b.float() + 2 * c[0, 0, 0]),
        (lambda out: kg.conv2d(x, w, out=out), F.conv2d(x.float(), w.float())),
        (lambda out: kg.attention(q, q, q, out=out), attended),
        (
            lambda out: kg.attention_packed(tokens, tokens, tokens, ends, ends, out=out, return_lse=True)[0],
            attended[0].transpose(0, 1),
        ),
    ):
        out = torch.full(expected.shape, c[0, 0, 0].item(), dtype=torch.float16)
        assert call(out) is out and out._version == 1
        torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=5e-3)


@pytest.mark.slow
def test_they_refuse_an_out_that_is_an_input_or_that_would_lose_a_gradient():
    a, q, out = half(8, 8), half(1, 2, 8, 16), half(1, 2, 8, 16)
    for call, cause in (
        (lambda: kg.matmul(a, a.clone(), out=a), "shares memory with a"),
        (lambda: kg.matmul(a, a.clone().requires_grad_(), out=a.clone()), "out= is given"),
        (lambda: kg.attention(q, out, out, out=out), "shares memory with k"),
        (lambda: kg.attention(q.clone().requires_grad_(), q, q, out=out), "out= is given"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            call()
