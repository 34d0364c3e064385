import ctypes
import gc
import threading

import numpy as np
import torch

from rl_training import DQNAgent, TD3Agent
from rl_training.compiler.runtime import runner
from rl_training.compiler.runtime import threads as pool
from tests.compiler.compiling import check
from tests.helpers import parameters


def trained(threads):
    agent = TD3Agent(5, 2, (32,), (32,), mini_batch_size=96, seed=0, threads=threads, device="cpu")
    rng = np.random.default_rng(0)
    obs, ended = rng.normal(size=(300, 5)), np.zeros(300, bool)
    agent.add_transitions(obs, rng.uniform(-1, 1, (300, 2)), obs[:, 0], obs, ended, ended)
    agent.update(400)
    return agent


def test_results_depend_neither_on_the_threads_nor_on_which_does_a_task(monkeypatch):
    expected = parameters(trained(threads=1))
    for threads, cores in ((2, 2), (3, 1), (3, 3)):
        monkeypatch.setattr(pool, "usable_cores", lambda cores=cores: cores)
        assert parameters(trained(threads)) == expected


def test_a_worker_does_a_whole_program_that_the_submiter_has_only_opened():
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


def test_worker_threads_end_with_their_agent(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    gc.collect()
    before = threading.active_count()
    agent = trained(threads=2)
    assert threading.active_count() == before + 1
    del agent
    gc.collect()
    assert threading.active_count() == before


def test_the_moments_of_dead_units_never_become_denormal():
    agent = DQNAgent(2, 2, hidden_sizes=[4], seed=0, device="cpu")
    agent.add_transitions([[1, 1]], [0], [1], [[1, 1]], [True], [False])
    agent.update(5)
    agent.networks["q"].head.layers[0].bias.data.fill_(-100)
    part = agent.executor.learner.q
    for _ in range(30):
        agent.update(50)
        moment = part.first_moment.numpy()
        assert not ((moment != 0) & (np.abs(moment) < np.finfo(np.float32).tiny)).any()
