"""Random programs that pass values between names, in loops and branches, do what Python does or are refused."""

import re
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import kgraph as kg
from kgraph import lang
from kgraph.errors import BuildError

NAMES = ["a", "b", "c", "left[0]", "left[1]", "right[0]", "right[1]", "state.x"]
START = """def program(x, y):
    a, b, c, state = x[0, {at}], x[1, {at}], x[2, {at}], SimpleNamespace(x=x[3, {at}])
    left, right = [x[4, {at}], x[5, {at}]], [x[6, {at}], x[7, {at}]]
"""
STATEMENTS = ["{0} = {1}", "{0}, {1} = {1}, {2}", "{0}, {1} = {1}, x[{j}, {at}]", "{0} = {1} + {2} * 3", "{0} += {1}"]
STATEMENTS += ["y[{j}, {at}] = y[{j}, {at}] * 5 + {0}"] * 2
OF_LISTS = ["left, right = right, left", "left = [{0}, {1}]", "right = left", "left.reverse()"]


class Copying:
    """A load gives a copy, where NumPy would give a view."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, key):
        return self.array[key].copy()

    def __setitem__(self, key, value):
        self.array[key] = value


def statements(random, names, at, indices, depth=1):
    for _ in range(random.randint(2, 4)):
        indent, j, kind = "    " * depth, random.choice(indices), random.random() * (depth < 3)
        if kind > 0.8:
            yield f"{indent}for j{depth} in range(x[{j}, 1] % 4):"
            yield from statements(random, names, at, [*indices, f"j{depth}"], depth + 1)
        elif kind > 0.65:
            yield f"{indent}if x[{j}, 2] % 2 == 0:"
            yield from statements(random, names, at, indices, depth + 1)
        else:
            form = random.choice(OF_LISTS if random.random() < 0.1 else STATEMENTS)
            yield indent + form.format(*random.choices(names, k=3), j=j, at=at)


def defined(source):
    exec(source, scope := {"lang": lang, "SimpleNamespace": SimpleNamespace})
    return scope["program"]


@pytest.mark.parametrize("at", ["0", ":"], ids=["scalars", "tiles"])
def test_it_does_what_python_does_or_says_what_to_write(at):
    built = 0
    for seed in range(150):
        names = (random := Random(seed)).sample(NAMES, 4)
        ends = [f"    y[{row}, {at}] = y[{row}, {at}] * 5 + {name}" for row, name in enumerate(names[:2])]
        source = START.format(at=at) + "\n".join([*statements(random, names, at, ["3", "4", "5"]), *ends])
        x, y = np.random.default_rng(seed).integers(0, 50, (2, 8, 4), np.int32)
        with np.errstate(over="ignore"):
            defined(source)(Copying(x), expected := Copying(y.copy()))
        source = re.sub(r"if (.*):", r"with lang.when(\1):", source).replace("range", "lang.loop")
        try:
            graph = lang.kernel(x=lang.In("8 4", "i32"), y=lang.InOut("8 4", "i32"))(defined(source))
        except BuildError as refusal:
            assert re.search("Make a new tile|use a tuple", str(refusal)), source
            continue
        built += 1
        assert (kg.simulate(graph, x, y) == expected.array).all(), source
    assert built > 100
