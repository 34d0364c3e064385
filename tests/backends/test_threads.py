import gc
import os
import platform
import threading

import numpy as np
import pytest

from rl_training import DQNAgent, TD3Agent
from rl_training.backends.compiled import threads as pool
from tests.helpers import parameters, python


def trained(threads):
    agent = TD3Agent(5, 2, (32,), (32,), mini_batch_size=96, seed=0, threads=threads, device="cpu")
    rng = np.random.default_rng(0)
    obs, ended = rng.normal(size=(300, 5)), np.zeros(300, bool)
    agent.add_transitions(obs, rng.uniform(-1, 1, (300, 2)), obs[:, 0], obs, ended, ended)
    agent.update(400)
    return agent


def test_results_do_not_depend_on_which_thread_does_a_task(monkeypatch):
    results = []
    for cores in (1, 2, 3):
        monkeypatch.setattr(pool, "usable_cores", lambda cores=cores: cores)
        results.append(parameters(trained(threads=3)))
    assert results[0] == results[1] == results[2]


def test_helper_threads_end_with_their_agent(monkeypatch):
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
    part = agent._core.brain.learner.q
    for _ in range(30):
        agent.update(50)
        moment = part.first_moment.numpy()
        assert not ((moment != 0) & (np.abs(moment) < np.finfo(np.float32).tiny)).any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_another_vector_width_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    narrow = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    environment = os.environ | narrow | {"NUMBA_CACHE_DIR": str(tmp_path / "file")}
    script = (
        "from rl_training.fused.simd import LANES; print(LANES)\n"
        "from tests.fused.test_equivalence import *\n"
        "for shape in SHAPES: test_gradients_and_parameters_match_autograd(*VARIANTS[9], shape)"
    )
    result = python("-c", script, env=environment)
    assert (result.returncode, result.stdout) == (0, "4\n"), result.stderr
