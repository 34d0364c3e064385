import pytest

from rl_training import machine
from rl_training.errors import ConfigError


def test_an_update_that_cannot_fit_is_refused_though_its_parts_would(small, monkeypatch):
    settings = {"hidden_sizes": [64], "batch_size": 64, "n_atom": 5000, "v_min": 0, "v_max": 1}
    learner = small("c51", settings).agent.executor.learner
    monkeypatch.setattr(machine, "memory_limit", lambda: 50 * len(learner.q.params))
    with pytest.raises(ConfigError, match=r"An update of .* widest layer .* Lower batch_size"):
        assert small("c51", settings).agent
