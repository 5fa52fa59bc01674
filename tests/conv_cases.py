"""Seeded random convolutions, with PyTorch's float64 results."""

from random import Random

import numpy as np
import pytest

import kgraph as kg
from kgraph.errors import ArgumentError

DIRECTIONS = ("forward", "backward_data", "backward_weights")


def tensors_of(problem, seed=0):
    """x, w and y, in their layouts."""
    generator = np.random.default_rng(seed)

    def tensor(shape, layout):
        order = layout.order(problem.rank)
        values = generator.standard_normal([shape[axis] for axis in order]).astype(problem.dtype.numpy)
        return values.transpose(np.argsort(order))

    return list(map(tensor, problem.shapes.values(), problem.layout))


def reference(problem, x, w, dy, bias=None):
    torch = pytest.importorskip("torch", reason="PyTorch is the reference")
    x, w, dy = (torch.tensor(array.astype(np.float64, order="C"), requires_grad=True) for array in (x, w, dy))
    function = getattr(torch.nn.functional, f"conv{'_transpose' * problem.transposed}{problem.rank}d")
    names = ("stride", "padding", "dilation", "groups", *["output_padding"] * problem.transposed)
    bias = None if bias is None else torch.tensor(bias.astype(np.float64))
    y = function(x, w, bias, **{name: getattr(problem, name) for name in names})
    results = (y, *torch.autograd.grad(y, (x, w), dy))
    return results[DIRECTIONS.index(problem.direction)].detach().numpy()


def run(device, plan, seed=0):
    """The plan's result, written over NaN, and PyTorch's."""
    problem, (x, w, y) = plan.problem, tensors_of(plan.problem, seed)
    bias = np.linspace(-1, 1, problem.k).astype(x.dtype) if problem.bias and problem.direction == "forward" else None
    *inputs, out = {"forward": (x, w, y), "backward_data": (y, w, x), "backward_weights": (x, y, w)}[problem.direction]
    result = device.call(plan, *inputs, *[bias] * (bias is not None), np.full_like(out, np.nan))
    return result, reference(problem, x, w, y, bias)


def random_problem(seed, small_groups=False):
    random = Random(seed)
    while True:
        rank, groups = random.choice([1, 2, 2, 2, 3]), random.choice([1, 1, 1, 2, 3])
        c, k = (groups * random.choice([1, 3, 8, 24, 40, 64, 64, 72][: 8 if groups == 1 else 6]) for _ in "ck")
        if small_groups:
            groups = random.choice([6, 13, 24, 40])
            c, k = (groups * each for each in random.choice([(1, 1)] * 5 + [(1, 2), (4, 4), (8, 4), (24, 24)]))

        def each(*choices, rank=rank):
            return tuple(random.choice(choices) for _ in range(rank))

        size = each(*{1: (5, 33, 70), 2: (4, 7, 9), 3: (2, 3, 5)}[rank])
        transposed, stride = random.random() < 0.25, each(*(1, 1, 2, 3)[: 3 if rank == 3 else 4])
        layouts = ["channels_last"] * 3 + ["channels_first"] * 2 + [random.choices(["NHWC", "NCHW", "CHWN"], k=3)]
        extras = {"direction": DIRECTIONS[seed % 3], "layout": random.choice(layouts), "bias": random.random() < 0.4}
        extras |= {"transposed": transposed, "output_padding": each(0, 1) if transposed else 0}
        windows = each(*(1, 2, 3)[: 2 if rank == 3 else 3]), stride, each(0, 1, 1, 3), each(1, 1, 2)
        try:
            problem = kg.Conv(
                random.randint(1, 3),
                c,
                k,
                size,
                *windows,
                groups,
                random.choice(["f16", "bf16", "bf16", "f32"]),
                **extras,
            )
        except ArgumentError:
            continue
        if problem.flops < 4e7 and np.prod(problem.shapes["y"]) < 4e4:
            return problem, random.choice([None, 1, 1, 3, 7])
