"""A compiled function's shortcut does what its call does, with no Python."""

import math
import sys

import numpy as np
import pytest
import torch

from rl_training.compiler import CompiledFunction, Counter, FaultError, Workspace, function
from rl_training.compiler.runtime import threads
from rl_training.compiler.shortcut import NO_SEED
from tests.compiler.test_programs import Descent


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(function, "CALLS_BEFORE_A_SHORTCUT", 1)


def advance(compiled, counts):
    """How many of the calls took the shortcut."""
    taken = 0
    for compiled.counter.owner.count in counts:
        if compiled.shortcut(seed := 100 + compiled.counter.owner.count):
            taken += 1
        else:
            compiled(seed)
    return taken


def descending(count=1):
    descent = Descent()
    options = {"counter": Counter(descent, "count"), "workspace": Workspace(count)}
    return descent, CompiledFunction(descent.step, **options)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch may draw with MKL")
@pytest.mark.parametrize("count", [1, 2])
def test_it_is_the_call_from_python(count, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    (called, slow), (taken, quick) = descending(), descending(count)
    for called.count in range(1, 65):
        slow.call(100 + called.count)
    assert advance(quick, range(1, 20)) == 16  # calls 1, 2 and 16 are checked against torch
    assert not quick.shortcut(NO_SEED)  # torch's global generator is Python's
    seen = set()
    sys.setprofile(lambda frame, event, _: event == "call" and seen.add(frame.f_code.co_name))
    try:
        assert advance(quick, range(20, 65)) == 45
    finally:
        sys.setprofile(None)
    assert seen == {"advance"} or count > 1  # whose threads are reviewed now and then
    assert torch.equal(taken.weight, called.weight)

    taken.rows += 96
    with pytest.raises(FaultError, match=r"out of range for size 96, at .*test_programs.py:\d+"):
        quick.shortcut(1)
    taken.rows = taken.rows - 96  # another tensor, which the program does not read
    assert not quick.shortcut(1)


class Sum:
    def __init__(self, term):
        self.count, self.total, self.scale = 1, torch.zeros((), dtype=torch.float64), 1
        self.add = lambda: self.total.add_(term(self.count) * self.scale)


FORMULAS = {
    "powers": lambda n: 1 - 0.9**n + n**2 + 2**n * 2**30 % 7,
    "remainders and rounding": lambda n: (7 - n) % 3 + (7 - n) // 3 + math.floor(-n / 3),
    "numpy": lambda n: np.cos(n) * np.exp(-n / np.float64(9)),
    "branches": lambda n: min(1.0, n / 30) if n % 2 else 10 ** -(n // 30),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_branches_and_changing_numbers_give_pythons_very_values(name):
    summing, expected = Sum(term := FORMULAS[name]), 0.0
    compiled, taken = CompiledFunction(summing.add, counter=Counter(summing, "count")), 0
    for count in range(1, 61):
        summing.scale = count + 0.5
        taken, expected = taken + advance(compiled, [count]), expected + term(count) * summing.scale
    assert (float(summing.total), taken > 30) == (expected, True)
