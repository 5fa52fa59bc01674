"""Python's own idioms in a tile program mean what they mean in Python, or are refused with their line."""

import contextlib
import itertools
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import sympy

import kgraph as kg
from kgraph import lang
from kgraph.errors import BuildError

X = np.arange(1, 7, dtype=np.float32)
STEPS = np.arange(6)
N = sympy.Symbol("N", integer=True, nonnegative=True)
CALLS = 0
CARRIED, REFUSED = {}, {}


def gives(expected):
    return lambda function: CARRIED.setdefault(function.__name__, (function, expected))


def refused(message):
    return lambda function: REFUSED.setdefault(function.__name__, (function, message))


def build(function):
    return lang.kernel(x=lang.In("N"), w=lang.Scalar(), y=lang.InOut("N"))(function)


@gives(X * 2 * 0.5**STEPS)
def scalar_parameter(x, w, y):
    for j in lang.loop(x.shape[0]):
        y[j] = x[j] * w
        w *= 0.5


@gives(X + 1)
def index_under_two_names(x, w, y):
    first = offset = lang.grid(1)
    for j in lang.loop(x.shape[0]):
        y[j] = x[offset] + x[first]
        offset += 1


@gives(X.cumsum() + 1)
def loaded_scalar_under_two_names(x, w, y):
    first = total = x[0]
    for j in lang.loop(x.shape[0]):
        total += x[j]
        y[j] = total * first


@gives(X)
def tile_of_indices_updated_by_a_helper(x, w, y):
    def advance(tile):
        tile += 2

    lanes = lang.Span(0, 2).columns
    for j in lang.loop(x.shape[0], tile=2):
        y[j] = x[lanes]
        with lang.when(j.start >= 0):
            advance(lanes)


@gives([1, 2, 10, 20, 30, 40])
def delay_line(x, w, y):
    older, newer = x[0], x[1]
    for j in lang.loop(x.shape[0]):
        y[j] = older
        older, newer = newer, x[j] * 10


@gives([1, 2, 3, 4, 6, 8])
def swapped_tiles_updated_in_place(x, w, y):
    front, back = lang.zeros(1, 2), lang.zeros(1, 2)
    for j in lang.loop(x.shape[0], tile=2):
        front += x[j]
        y[j] = front
        front, back = back, front


@gives(X.cumsum() * 10)
def nested_lists_made_anew(x, w, y):
    sums = [[0.0, 0.0], [0.0, 0.0]]
    for j in lang.loop(x.shape[0]):
        sums = [[total + x[j] * (2 * m + n + 1) for n, total in enumerate(row)] for m, row in enumerate(sums)]
        y[j] = sum(map(sum, sums))


@gives(X.cumsum())
def number_that_becomes_a_value(x, w, y):
    total = 0
    for j in lang.loop(x.shape[0]):
        total += x[j]
        y[j] = total


@gives(np.full(6, 15))
def counter_that_is_read_afterwards(x, w, y):
    count = 0
    for j in lang.loop(x.shape[0]):
        for _ in lang.loop(j):
            count += 1
    y[lang.Span(0, 8)] = count


@gives([1, 1, 2, 3, 5, 8])
def assignments_that_happen_at_once(x, w, y):
    a, b = 0, 1
    for j in lang.loop(x.shape[0]):
        a, b = b, a + b
        y[j] = a


@gives(X.cumsum() * 3)
def item_attribute_and_entry(x, w, y):
    items, thing, entries = [0.0], SimpleNamespace(inner=SimpleNamespace(total=lang.zeros())), {"total": 0.0}
    for j in lang.loop(x.shape[0]):
        items[0] += x[j]
        thing.inner.total = thing.inner.total + x[j]
        entries["total"] += x[j]
        y[j] = items[0] + thing.inner.total + entries["total"]


@gives(X.cumsum() + X)
def tuple_that_is_rebuilt(x, w, y):
    State = namedtuple("State", "total peak")
    state = State(0.0, -np.inf)
    for j in lang.loop(x.shape[0]):
        state = State(state.total + x[j], lang.maximum(state.peak, x[j]))
        y[j] = state.total + state.peak


@gives(X.cumsum())
def closure(x, w, y):
    total = lang.zeros()

    def add(term):
        nonlocal total
        total = total + term

    for j in lang.loop(x.shape[0]):
        add(x[j])
        y[j] = total


@gives(X)
def span_that_moves(x, w, y):
    at = lang.Span(0, 2)
    for j in lang.loop(x.shape[0], tile=2):
        y[j] = x[at]
        at = lang.Span(at.start + 2, 2)


@gives([1, 2, 0, 0, 0, 0])
def span_whose_start_moves_later(x, w, y):
    start = lang.zeros(dtype="i32")
    at = lang.Span(start, 2)
    start += 2
    y[lang.Span(0, 2)] = x[at]


@gives([1, -2, 3, 4, 5, 6])
def number_in_a_branch(x, w, y):
    i, sign = lang.grid(x.shape[0]), 1.0
    with lang.when(i == 1):
        sign = -1.0
    y[i] = x[i] * sign


@gives(X)
def temporaries_that_are_reused(x, w, y):
    name, part = "first", x[lang.Span(0, 4)]
    y[lang.Span(0, 4)] = part * len(name)
    for j in lang.loop(x.shape[0], tile=2):
        for name in ("a", "b"):
            part = x[j] * len(name)
        y[j] = part


@gives(X)
def loop_behind_a_generator_and_branch_behind_a_manager(x, w, y):
    def halves():
        for j in lang.loop(x.shape[0]):
            yield from (j, j)

    @contextlib.contextmanager
    def unless(condition):
        with lang.when(~condition):
            yield

    for j in halves():
        with unless(j < 0):
            y[j] = y[j] + x[j] / 2


@gives(X)
def sizes_compare_as_values(x, w, y):
    i, n = lang.grid(x.shape[0]), x.shape[0]
    assert x.shape == y.shape
    with lang.when((n % 3 == 0) & (n != 5) & (n // 4 == 1) & (n > 2) & (N >= 6) & sympy.Eq(N, 6)):
        y[i] = x[i] * lang.where(2 * n == 12, 1, 0)


@gives([1, 3, 6, 9, 12, 15])
def loop_from_below_zero(x, w, y):
    i, total = lang.grid(x.shape[0]), 0.0
    for j in lang.loop(i + 1, start=i - 2):
        total += x[j]
    y[i] = total


@gives([1, 2, 0, 0, 0, 0])
def exit_that_python_never_takes(x, w, y, never=False):
    for k in range(2):
        with lang.when(x[k] > 0):
            if never:
                continue
            y[k] = x[k]


@refused("enumerate")
def enumerated(x, w, y):
    for n, j in enumerate(lang.loop(x.shape[0])):
        y[j] = x[j] * (n // 4)


@refused("zip")
def zipped(x, w, y):
    for j, factor in zip(lang.loop(x.shape[0]), itertools.cycle([1, 2])):
        y[j] = x[j] * factor


@refused("`factors` changes inside a lang.when")
def iterator_in_a_branch(x, w, y):
    factors = (factor for factor in [1, 1, 3])
    next(factors)
    with lang.when(w > 0):
        y[0] = next(factors)


@refused("`queue` changes inside a lang.loop")
def container_that_grows(x, w, y):
    queue = deque()
    for j in lang.loop(x.shape[0]):
        queue.append(x[j])


@refused("`flags` changes")
def array_that_is_written(x, w, y):
    flags = np.zeros(2)
    with lang.when(w > 0):
        flags[0] = 1


@refused(r"`CALLS = lang.full\(0")
def global_number(x, w, y):
    global CALLS
    CALLS = 0
    for _ in lang.loop(3):
        CALLS += 1


@refused("from NoneType to Value")
def value_that_starts_as_none(x, w, y):
    first = None
    for j in lang.loop(x.shape[0]):
        first = x[j] if first is None else first


@refused("not known while")
def flag_for_the_first_trip(x, w, y):
    is_first = True
    for j in lang.loop(x.shape[0]):
        y[j] = 1 if is_first else 2
        is_first = False


@gives([15, 0, 0, 0, 0, 0])
def old_value_kept_under_another_name(x, w, y):
    total = 0.0
    for j in lang.loop(x.shape[0]):
        before = total
        total += x[j]
    y[0] = before


@refused("cannot leave a lang.when")
def returning(x, w, y):
    with lang.when(w > 0):
        return
    y[0] = 1


@refused("cannot leave a lang.when")
def continuing(x, w, y):
    for j in lang.loop(x.shape[0]):
        with lang.when(j == 0):
            continue
        y[j] = x[j]


@refused("cannot leave a lang.when")
def breaking_a_python_loop(x, w, y):
    for k in range(3):
        y[k] = 1
        with contextlib.ExitStack() as stack:
            stack.enter_context(lang.when(x[k] > 0))
            break


@refused("cannot leave a lang.when")
def choosing_a_result(x, w, y):
    def sign(v):
        with lang.when(v < 0):
            return -1
        return 1

    y[0] = sign(w)


@refused("for a `with` statement")
def if_when(x, w, y):
    if lang.when(w > 0):
        y[0] = 1


@refused("for a `with` statement")
def bare_when(x, w, y):
    lang.when(w > 0)


@refused("for a `for` statement")
def summed_generator(x, w, y):
    y[0] = sum(1 for _ in lang.loop(3))


@refused("span is not a number")
def span_equals(x, w, y):
    y[0] = lang.Span(0, 2) == 0


@refused("not known while")
def python_branch_on_a_size(x, w, y):
    y[0] = 1 if x.shape[0] == 6 else 2


@refused("sympy.Eq")
def sympy_equals(x, w, y):
    with lang.when(N % 2 == 0):
        y[0] = 1


@refused(r"x.shape\[0\] - 1")
def last_element(x, w, y):
    y[0] = x[-1]


@refused("tensor in memory")
def iterating_a_tensor(x, w, y):
    y[0] = sum(x)


@refused("Use lang.loop for range")
def range_of_a_size(x, w, y):
    range(x.shape[0])


@refused("cannot hold")
def dividing_integers_in_place(x, w, y):
    tile = x[lang.Span(0, 2)].astype("i32")
    tile /= 2


@refused("`best` may or may not be the tile")
def second_name_from_a_branch(x, w, y):
    total, best = lang.zeros(1, 2), lang.zeros(1, 2)
    for j in lang.loop(x.shape[0], tile=2):
        total += x[j]
        with lang.when(j.start == 2):
            best = total
    y[lang.Span(0, 2)] = best


@refused("`oldest` may or may not be the tile")
def second_name_after_three_trips(x, w, y):
    newest, newer, older, oldest = (lang.zeros(1, 2) for _ in range(4))
    for _ in lang.loop(x.shape[0]):
        oldest, older, newer = older, newer, newest
    newest += 1
    y[lang.Span(0, 2)] = oldest


@refused("replaces a list that has another name")
def second_name_for_a_list(x, w, y):
    mine, other = [x[0]], [x[1]]
    with lang.when(w > 1):
        mine = other
    mine[0] = x[2]
    y[0] = other[0]


@refused("missing 1 required")
def python_type_error(x, w, y):
    x[lang.Span(0, 2)].repeat(2)


@pytest.mark.parametrize("name", CARRIED)
def test_it_means_what_it_means_in_python(device, name):
    function, expected = CARRIED[name]
    graph = build(function)
    np.testing.assert_array_equal(kg.simulate(graph, X, 2.0, np.zeros_like(X)), expected)
    np.testing.assert_array_equal(device.run(graph, X, 2.0, np.zeros_like(X)), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_at_its_line(name):
    function, message = REFUSED[name]
    with pytest.raises(BuildError, match=message) as refusal:
        build(function)
    lines = {line for _, _, line in function.__code__.co_lines() if line}
    place, text = str(refusal.value).splitlines()[-1].strip().split(": ", 1)
    assert place.startswith("test_python_state.py:") and text
    assert min(lines) < int(place.split(":")[1]) <= max(lines)


def test_a_rebound_sum_of_products_stays_in_the_matrix_units_accumulator(random):
    def product(rebinds):
        @lang.kernel(a=lang.In("64 K", "f16"), b=lang.In("K 64", "f16"), d=lang.Out("64 64"))
        def kernel(a, b, d):
            total = 0.0 if rebinds else lang.zeros(64, 64)
            for k in lang.loop(a.shape[1], tile=64):
                if rebinds:
                    total = total + a[:, k] @ b[k, :]
                else:
                    total += a[:, k] @ b[k, :]
            d[:, :] = total

        return [line for line in kg.emit(kernel).splitlines() if "//" not in line]

    assert product(rebinds=True) == product(rebinds=False)


def test_deep_nests_are_recorded_a_few_times_each(capsys):
    def nest(y, depth):
        for _ in lang.loop(1):
            nest(y, depth - 1) if depth else print("recorded")

    lang.kernel(y=lang.Out("1"))(lambda y: nest(y, 12))
    assert capsys.readouterr().out.count("recorded") < 20
