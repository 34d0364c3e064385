import importlib.util

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_training
from rl_training.errors import ConfigError
from tests.helpers import metric_lines


def test_a_resumed_run_shows_each_step_once(small):
    folder = small(tensorboard=True).learn(60).run_dir
    rl_training.load(folder).learn()
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("updates")
    expected = [(step, metrics["updates"]) for step, metrics in metric_lines(folder)]
    assert [(event.step, event.value) for event in events] == expected


def test_a_missing_extra_is_named(small, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r'pip install ".\[tensorboard\]"'):
        small(tensorboard=True)
