"""Recording an update takes little more memory than making it, and that is asked for at once."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rl_training import machine
from rl_training.compiler.trace.record import Recording, run_recorded
from rl_training.compiler.trace.scalars import Uses
from rl_training.errors import ConfigError


def test_a_recording_keeps_no_intermediate_and_confuses_none():
    x, made = torch.ones(1000), []

    def function():
        for _ in range(50):
            made.append(StorageWeakRef((x * 2).untyped_storage()).expired())

    run_recorded(function, recording := Recording(Uses(1)))
    assert made == [True] * 50
    assert [storage.size for storage in recording.storages] == [1000] * 51


def test_an_update_that_cannot_fit_is_refused_though_its_parts_would(small, monkeypatch):
    settings = {"hidden_sizes": [64], "batch_size": 64, "n_atom": 5000, "v_min": 0, "v_max": 1}
    learner = small("c51", settings).agent.executor.learner
    monkeypatch.setattr(machine, "memory_limit", lambda: 50 * len(learner.q.params))
    with pytest.raises(ConfigError, match=r"An update of .* widest layer .* Lower batch_size"):
        assert small("c51", settings).agent
