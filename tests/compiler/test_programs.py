"""A program is a value, which is loaded onto memory and called from Python or a compiled loop."""

import copy
import ctypes
import gc
import math
import pickle
import sys

import numpy as np
import pytest
import torch

from rl_training.compiler import (
    Counter,
    FaultError,
    LoadedProgram,
    UnsupportedError,
    Workspace,
    build,
    host_target,
    record,
)
from rl_training.compiler.runtime import runner, threads
from rl_training.compiler.scalar.methods import compiled
from tests.compiler.compiling import check
from tests.processes import python


class Descent:
    """Noisy SGD on a least-squares problem, with a rate that falls with the count."""

    def __init__(self, seed=0, term=lambda count: 0.05 / (1 + count / 10)):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.y = (torch.randn(96, n, generator=generator) for n in (40, 24))
        self.weight = torch.zeros(40, 24, requires_grad=True)
        self.count, self.term, self.rows = 1, term, torch.arange(96)

    def step(self):
        rows = self.rows[torch.randint(96, (64,))]
        errors = torch.dropout(self.x[rows], 0.1, True) @ self.weight - self.y[rows]
        (grad,) = torch.autograd.grad(errors.square().sum(1).mean(), self.weight)
        with torch.no_grad():
            self.weight -= self.term(self.count) * (grad + 0.1 * torch.randn_like(grad))

    def recorded(self):
        return record(self.step, Counter(self, "count"))

    def loaded(self, threads=1):
        recording = self.recorded()
        return LoadedProgram(build(recording, host_target(), threads), recording.inputs())


def steps(step, first: int, count: int) -> int:
    """How many steps were taken."""
    for number in range(count):
        if not step(first + number, 100 + first + number):
            return number
    return count


def loop_of(program):
    try:
        return compiled(steps, program.for_loops())
    except UnsupportedError as error:
        if "torch makes its draws" in str(error) and torch.__version__ < "2.6":
            pytest.skip("this torch draws with MKL")
        raise


def test_one_program_loads_twice_onto_different_tensors():
    one, other = Descent(0), Descent(1)
    recording = one.recorded()
    program = pickle.loads(pickle.dumps(build(recording, host_target())))
    twins = {x.data_ptr(): vars(other)[n] for n, x in vars(one).items() if torch.is_tensor(x)}
    inputs = recording.inputs()
    moved = {number: twins.get(x.data_ptr(), x) for number, x in inputs.items()}
    expected = copy.deepcopy([one, other])
    loaded = [LoadedProgram(program, tensors) for tensors in (inputs, moved)]
    for count in range(1, 6):
        for program, on_torch in zip(loaded, expected, strict=True):
            program.run(count, seed=count)
            on_torch.count = count
            torch.manual_seed(count)
            on_torch.step()
    torch.testing.assert_close([one.weight, other.weight], [x.weight for x in expected])
    assert not torch.allclose(one.weight, other.weight, atol=0.01)


_IN_A_NEW_PROCESS = """
import pickle, sys, torch
from rl_training import compiler
x = torch.arange(4.0)
program = pickle.loads(bytes.fromhex(sys.argv[1]))
compiler.LoadedProgram(program, {0: x}).run()
compiler.CompiledFunction(lambda: x.add_(torch.rand(4).floor() + 1)).call(seed=0)
print(x.tolist())
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("rl_training.")}))
"""


def test_it_runs_in_another_process_which_loads_nothing_else_of_ours():
    x = torch.zeros(4)
    program = build(record(lambda: x.mul_(3)), host_target())
    result = python("-c", _IN_A_NEW_PROCESS, pickle.dumps(program).hex())
    assert result.stdout == "[1.0, 4.0, 7.0, 10.0]\ncompiler errors machine\n", result.stderr


def test_scalar_code_and_pages_need_no_torch():
    modules = "rl_training.compiler.scalar.methods, rl_training.compiler.runtime.pages"
    assert python("-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("given", [{}, {0: torch.zeros(3)}, {0: torch.zeros(4).double()}])
def test_memory_that_does_not_fit_is_refused(given):
    x = torch.zeros(4)
    program = build(record(lambda: x.mul_(3)), host_target())
    with pytest.raises(ValueError, match=r"Input 0 must be a CPU tensor on 4 .*float32"):
        LoadedProgram(program, given)
    with pytest.raises(ValueError, match="workspace of 1 threads"):
        LoadedProgram(program, {0: x}, Workspace(2))


def test_inputs_that_share_what_is_written_are_refused():
    x, y = torch.zeros(4), torch.ones(4)
    program = build(record(lambda: x.add_(y.flip(0))), host_target())
    with pytest.raises(UnsupportedError, match="two tensors"):
        LoadedProgram(program, dict.fromkeys(program.inputs, x))


@pytest.mark.parametrize(("count", "pythons_calls"), [(1, 0), (2, 4)])
def test_a_compiled_loop_is_so_many_calls_from_python(count, pythons_calls, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    called, looped = Descent(), Descent()
    program, loop = called.loaded(), loop_of(looped.loaded(count))
    for number in range(1, 65):
        program.run(number, 100 + number)
    gc.collect()  # the loop alone holds its program
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        taken = loop(1, 64)
    finally:
        sys.setprofile(None)
    assert (taken, seen.count("run"), bool(seen)) == (64, pythons_calls, bool(pythons_calls))
    assert torch.equal(looped.weight, called.weight)
    assert (called.x @ called.weight - called.y).square().mean() < called.y.square().mean()


def test_a_fault_ends_a_loop_with_its_line():
    descent = Descent()
    loop = loop_of(descent.loaded())
    descent.rows += 96
    with pytest.raises(FaultError, match=r"out of range for size 96, at .*test_programs.py:\d+"):
        loop(1, 5)
    descent.rows -= 96
    assert loop(1, 5) == 5


class Sum:
    def __init__(self, term):
        self.count, self.term, self.total = 1, term, torch.zeros((), dtype=torch.float64)
        recording = record(lambda: self.total.add_(self.term(self.count)), Counter(self, "count"))
        self.program = LoadedProgram(build(recording, host_target()), recording.inputs())


# Each formula, and the steps from a count of 1 for which it holds.
FORMULAS = {
    "powers": (lambda n: 1 - 0.9**n + n**2, 40),
    "negative remainders": (lambda n: (7 - n) % 3 + (7 - n) // 3 + (n / 4) % -1.5, 40),
    "rounding": (lambda n: math.floor(-n / 3) + math.ceil(n / 7) + abs(5 - n), 40),
    "numpy": (lambda n: np.cos(n) * np.exp(-n / np.float64(9)), 40),
    "a bool": (lambda n: n % 3 == 0, 40),
    "a branch": (lambda n: min(1.0, n / 30), 29),
    "a power that turns to a float": (lambda n: 10 ** -(n // 30), 29),
    "a division by zero": (lambda n: 1 / (9 - n), 8),
    "a huge integer": (lambda n: 2**n * 2**30 % 7, 22),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_loop_computes_the_counters_formulas_or_stops(name):
    term, holds = FORMULAS[name]
    summing = Sum(term)
    assert loop_of(summing.program)(1, 40) == holds
    assert float(summing.total) == pytest.approx(sum(map(term, range(1, holds + 1))), rel=1e-14)


@pytest.mark.parametrize(("term", "name"), [(lambda n: n ^ 5, "xor"), (lambda n: 3**39 % n, 3**39)])
def test_a_formula_that_needs_python_is_named(term, name):
    with pytest.raises(UnsupportedError, match=rf"cannot be called from a loop.* meets {name}"):
        Sum(term).program.for_loops()


def test_a_worker_does_a_whole_program_that_the_submitter_has_only_opened():
    x, result = torch.randn(64, 80), torch.zeros(80)
    program = check(lambda x: result.copy_(x.exp().sum(0)), x, threads=2)
    tasks, stages = program._run.args
    queue = np.zeros((runner.CLAIMED + 2, runner.ROW), np.int64)
    rows = [runner.THREADS, runner.TASKS, runner.OPENED, runner.POLL_LIMIT]
    queue[rows, 0] = 2, tasks, stages, 10
    x.zero_()
    serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(runner.runner().serve)
    serve(queue.ctypes.data, 1)
    assert (queue[runner.FINISHED, 0], result.tolist()) == (2 * stages, [64] * 80)
