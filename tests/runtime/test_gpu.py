"""What only a GPU can show. The other files run their `device` tests there too."""

from concurrent.futures import ThreadPoolExecutor

import programs
import pytest

import kgraph as kg


def halves(torch, *shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def assert_product(torch, result, a, b):
    torch.testing.assert_close(result.float(), a.float() @ b.float(), rtol=2**-7, atol=1e-2)


@pytest.mark.parametrize("sizes", [(4096, 4096, 1024), (3000, 5000, 520), (1999, 2003, 1009)])
def test_every_multiprocessor_busy(torch, sizes):
    m, n, k = sizes
    a, b = halves(torch, m, k), halves(torch, n, k).T
    results = [kg.matmul(a, b, out=torch.full((m, n), torch.nan, device="cuda", dtype=a.dtype)) for _ in range(3)]
    assert_product(torch, results[0], a, b)
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("n", [40_000, 40_001])
def test_tensors_past_two_to_the_31_elements(torch, n):
    a, b = halves(torch, 60_000, 16), halves(torch, 16, n)
    huge = kg.matmul(a, b)
    assert huge.numel() > 2**31
    assert_product(torch, huge[-300:], a[-300:], b)
    thin = halves(torch, n, 8) / 64
    torch.testing.assert_close(
        kg.matmul(huge, thin)[-300:].float(), huge[-300:].float() @ thin.float(), rtol=2**-7, atol=0.05
    )


def test_work_joins_the_current_stream(torch):
    a, b, stream = halves(torch, 256, 256), halves(torch, 256, 256), torch.cuda.Stream()
    kg.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        a.normal_()
        result = kg.matmul(a, b)
    stream.synchronize()
    assert_product(torch, result, a, b)


def test_capture_in_a_cuda_graph_even_on_first_use(torch):
    a, b, graph = halves(torch, 200, 96), halves(torch, 96, 72), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kg.matmul(a, b, tile=(64, 72, 32))
    for _ in range(2):
        a.normal_()
        graph.replay()
        assert_product(torch, result, a, b)


def test_nothing_is_copied_where_there_may_be_no_workspace(torch):
    a, b, out = halves(torch, 300, 301)[:, 1:].T, halves(torch, 300, 600)[:, ::2], halves(torch, 300, 300)
    plan = kg.plan(kg.Gemm(300, 300, 300, a.dtype, "crr", workspace_limit=0))
    torch.cuda.reset_peak_memory_stats()
    plan(a, b, out)
    kg.matmul(a, b, out=out, id=plan.id)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_product(torch, out, a, b)


def test_threads_that_have_no_context_yet(torch):
    pairs = [(halves(torch, 128, 64), halves(torch, 64, 128)) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for result, pair in zip(pool.map(lambda pair: kg.matmul(*pair), pairs), pairs, strict=True):
            assert_product(torch, result, *pair)


def test_one_size_at_many_addresses_from_many_threads_and_in_a_cuda_graph(torch):
    pairs, graph = [(halves(torch, 256, 128), halves(torch, 128, 256)) for _ in range(400)], torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: kg.matmul(*pair), pairs))
    with torch.cuda.graph(graph):
        captured = [kg.matmul(*pair) for pair in pairs[:8]]
    graph.replay()
    for result, pair in zip(results + captured, pairs + pairs[:8], strict=True):
        assert_product(torch, result, *pair)


def test_cupy(torch, random):
    cupy = pytest.importorskip("cupy")
    a, b = random(100, 64, dtype="f16"), random(72, 64, dtype="f16")
    with cupy.cuda.Stream(non_blocking=True):
        result = kg.matmul(cupy.asarray(a)[::-1], cupy.asarray(b).T)
        weights = kg.compile(programs.softmax())(result.astype("f"))
        programs.assert_close(result.get(), programs.wide(a)[::-1] @ programs.wide(b).T)
        programs.assert_close(weights.get(), programs.softmax_reference(result.get()))


def test_mixed_devices(torch):
    with pytest.raises(kg.KGraphError, match="a is on GPU 0, b is on the CPU"):
        kg.matmul(halves(torch, 8, 8), halves(torch, 8, 8).cpu())


def test_a_lowered_graph_refuses_strides_that_it_was_not_lowered_for(torch):
    kernel, a = kg.compile(kg.plan(programs.gemm(dtype="bf16")).stages[0].graph), halves(torch, 64, 64)
    with pytest.raises(kg.KGraphError, match="axis 1 of b is contiguous"):
        kernel(a, a.T)


@pytest.mark.parametrize("m", [16, 512])
def test_long_sums_of_8_bit_products_keep_their_bits(torch, m):
    a, b = (halves(torch, rows, 16384).to(torch.float8_e4m3fn) for rows in (m, 512))
    exact = a.double() @ b.double().T

    def error(**options):
        result = kg.matmul(a, b.T, out=torch.empty(m, 512, device="cuda"), split_k=1, **options)
        return (result - exact).norm() / exact.norm()

    assert error() < 1.5e-4 < error(fast_accum=True) < 5e-3
