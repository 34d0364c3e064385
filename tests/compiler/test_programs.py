"""A program is a value, which is loaded onto memory and called."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch

from rl_training.compiler import (
    Counter,
    LoadedProgram,
    UnsupportedError,
    Workspace,
    build,
    host_target,
    record,
)
from rl_training.compiler.runtime import runner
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
