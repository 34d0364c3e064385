"""Without a declared time limit, evaluation plays an episode to its end, if it has one."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces

import rl_training
from rl_training.errors import TrainingWarning
from rl_training.run import progress
from tests.envs.test_vector import several


class Wage(gym.Env):
    """It pays 1 a step. `steps` collects the length of each episode."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, length, steps=None):
        self.length, self.steps = length, [] if steps is None else steps

    def reset(self, *, seed=None, options=None):
        self.steps.append(0)
        return 0, {}

    def step(self, action):
        self.steps[-1] += 1
        return 0, 1.0, False, self.steps[-1] == self.length, {}


def test_a_year_of_half_hours_is_scored_whole(small):
    assert small(env=partial(Wage, 17_520)).evaluate(num_episodes=1)["eval_return_mean"] == 17_520


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(progress, "SCORED_STEPS", 10)
    monkeypatch.setattr(progress, "ENDLESS_STEPS", 100)


@pytest.mark.usefixtures("short")
def test_copies_side_by_side_are_played_to_their_ends_or_cut_alike(small):
    assert small(env=several(partial(Wage, 70))).evaluate()["eval_return_mean"] == 70
    with pytest.warns(TrainingWarning, match="capped at 10 steps"):
        assert small(env=several(partial(Wage, None))).evaluate()["eval_return_mean"] == 10


@pytest.mark.usefixtures("short")
@pytest.mark.filterwarnings("ignore:An evaluation episode did not end")
def test_a_run_waits_only_once_for_an_endless_episode(small):
    envs = {"env": partial(Wage, None), "eval_env": partial(Wage, None, lengths := [])}
    first = small(**envs).learn(40)
    second = rl_training.load(first.run_dir, **envs).learn(80)
    assert first.metrics["eval_return_mean"] == second.metrics["eval_return_mean"] == 10
    assert lengths[:2] + lengths[-2:] == [100, 10, 10, 10]
    assert lengths.count(100) == 1
