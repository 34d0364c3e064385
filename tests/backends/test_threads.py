import gc
import threading

import numpy as np

from rl_training import DQNAgent, TD3Agent
from rl_training.compiler.runtime import threads as pool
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
