"""Compiled methods against Python running the same lines."""

import operator
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_training.compiler.intrinsics import current, in_python, vector_in
from rl_training.compiler.scalar.methods import compiled, compiled_with_test, counters


class Part:
    def __init__(self, scale):
        self.scale = scale

    def scaled(self, value):
        if value < 0:
            return -value * self.scale
        return value + 0.5


class Sums:
    def __init__(self, values, parts, seed):
        self.table = np.array([values, values[::-1]], np.float32)
        self.out, self.flags = np.zeros_like(self.table), np.zeros(len(values), bool)
        self.counts, self.parts, self.rng = counters(2), parts, np.random.default_rng(seed)

    def run(self, limit: int, weight: float) -> int:
        self.out[1] = self.table[0]
        self.out[0, 1:] = 7
        total = 0.0
        for index in range(1, min(limit, len(self.flags))):
            value = float(self.table[1, index])
            for part in self.parts:
                if part is not None:
                    total += part.scaled(value) * weight
            self.flags[index] = value > 1 and (index % 2 == 0 or not self.rng.random() < 0.5)
            self.counts[0] += index // 2 << 1 if self.flags[index] else -1
        while total > 1:
            total, self.counts[1] = total / 2, self.counts[1] + 1
        self.out[0, 0] = max(abs(total), 0.25) ** 2
        return int(np.array_equal(self.table[0], self.table[1]))

    def state(self):
        return self.out.tolist(), self.flags.tolist(), self.counts.tolist(), self.rng.random()


@given(
    st.lists(st.integers(-9, 9), min_size=1, max_size=12),
    st.sampled_from([[], [Part(2)], [Part(0.5), None, Part(3.0)]]),
    st.integers(0, 14),
    st.floats(-4, 4),
)
def test_it_does_what_python_does(values, parts, limit, weight):
    ours, pythons = (Sums(values, parts, limit) for _ in "ab")
    assert compiled(ours.run)(limit, weight) == pythons.run(limit, weight)
    assert ours.state() == pythons.state()


def read(array, index: int) -> int:
    return array[index]


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_raises(index):
    function = compiled(read, np.arange(3))
    with pytest.raises(IndexError):
        function(index)
    assert function(2) == 2


@pytest.mark.parametrize("arguments", [(), (0, 1), ("0",), (0.5,)])
def test_wrong_arguments_raise(arguments):
    with pytest.raises(TypeError):
        compiled(read, np.arange(3))(*arguments)


def total_of(given: object) -> int:
    vector, total = vector_in(given, np.float32), 0
    for index in range(len(vector)):
        total += int(vector[index])
    return total


NINE = np.arange(9, dtype=np.float32)


@pytest.mark.parametrize(
    "given",
    [NINE, NINE[4:], NINE[::2], NINE.reshape(3, 3), NINE.astype(">f4"), np.float32(3), [1.0], None],
    ids=str,
)
def test_only_a_plain_vector_is_read_in_place(given):
    assert compiled(total_of)(given) == total_of(given)


def listing(array):
    return [array[0]]


def test_what_it_cannot_compile_is_named():
    with pytest.raises(SyntaxError, match=r"\[array\[0\]\]"):
        compiled(listing, NINE)


class Meter:
    """Compiled code reads and sets its attributes, and calls Python."""

    def __init__(self, period=None):
        self.count, self.level, self.period, self.notes = 0, 0.5, period, []
        self.flags, self.react, self.double = np.zeros(3, bool), self.note, compiled(twice)

    @property
    def share(self):
        return current(self.count) / (self.period or 8)

    @in_python
    def note(self, *values):
        self.notes.append(values)
        self.react = max if len(self.notes) == 2 else self.react
        return 1 / (9 - self.count)

    def mark(self, at, value=True):
        self.flags[at] = value

    def run(self, steps: int) -> int:
        for step in range(steps):
            self.count += self.double(step)
            self.level = float(current(self.react)(self.share, current(self.level), step > 0))
            self.mark(step % 3)
            if current(self.react) is max and self.flags.any() and not self.flags.all():
                self.note(self.flags, None)
        return current(self.count)


def twice(number: int) -> int:
    return 2 * number


@pytest.mark.parametrize("period", [None, 0, 5])
def test_attributes_and_calls_of_python_mean_what_they_do_there(period):
    ours, pythons = Meter(period), Meter(period)
    assert compiled(ours.run)(5) == pythons.run(5) == 20
    assert (ours.level, repr(ours.notes)) == (pythons.level, repr(pythons.notes))
    assert len(ours.notes) == 3


def test_an_exception_ends_compiled_code_and_nothing_leaks():
    meter = Meter()
    run, meter.count = compiled(meter.run), 7
    with pytest.raises(ZeroDivisionError):
        run(5)
    assert (meter.count, len(meter.notes)) == (9, 2)
    meter.flags[:], before = True, (sys.getrefcount(max), sys.getallocatedblocks())
    run(10_000)
    assert sys.getrefcount(max) == before[0]
    assert sys.getallocatedblocks() < before[1] + 100


def test_it_can_tell_when_an_attribute_that_it_read_once_has_changed():
    meter = Meter()
    run, is_current = compiled_with_test(meter.run)
    run(2)
    assert is_current()
    meter.period = 3
    assert not is_current()


def stale(meter) -> int:
    meter.count += 1
    return meter.count


def test_an_attribute_that_it_sets_cannot_be_read_just_once():
    with pytest.raises(TypeError, match="sets count"):
        compiled(stale, Meter())


def root(values):
    if not np.size(values):
        return None
    return np.sqrt(values, values)


def fill(out, size: int) -> None:
    operator.setitem(out, ..., root(np.full((size, 2), 4.0)))


def test_objects_pass_through_compiled_functions_and_are_released():
    run, before = compiled(fill, out := np.zeros((3, 2))), sys.getallocatedblocks()
    for _ in range(1000):
        run(3)
    assert (out == 2).all()
    assert sys.getallocatedblocks() < before + 100
