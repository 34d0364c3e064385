from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import Auto, machine
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError
from rl_training.replay import replay as agent_replay
from rl_training.run.recipes import Task, apply_recipe
from rl_training.spaces.layout import Image, ObsLayout
from rl_training.spaces.plain_actions import DiscreteActions
from tests.helpers import parameters, same_run
from tests.run.test_resume import At
from tests.tasks import Drift, Sampler

IMAGE = spaces.Box(0, 255, (10, 10, 3), np.uint8)
SHORT = {"total_timesteps": 200, "eval_interval": 100, "eval_episodes": 1}


class InOtherUnits(gym.Wrapper):
    def __init__(self, reward=1e4):
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space, self.factor = spaces.Box(-np.inf, np.inf, (3,)), reward

    def _scaled(self, obs):
        return np.float32((obs + np.array([3, -40, 100])) * [1e-6, 1, 1e6])

    def reset(self, **arguments):
        return self._scaled(self.env.reset(**arguments)[0]), {}

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self._scaled(obs), reward * self.factor, *rest


def test_it_learns_in_any_units():
    model = Auto(env=InOtherUnits, eval_interval=0)
    model.learn(3_000)
    assert model.evaluate(num_episodes=20)["eval_return_mean"] > -250 * 1e4


def test_a_higher_total_gets_the_schedules_of_a_run_that_asked_for_it():
    at_once = Auto(env_id="CartPole-v1", total_timesteps=40_000, algo_kwargs={"n_step": 2})
    tried = Auto(env_id="CartPole-v1", eval_interval=0, algo_kwargs={"n_step": 2})
    folder, q = tried.learn(150).run_dir, tried.agent.networks["q"]
    loaded = rl_training.load(folder).save("copy")
    for model in (tried, copied := rl_training.load(loaded)):
        model.learn(40_000, callbacks=[At(1_000)])
        assert model.config.algo_kwargs == at_once.config.algo_kwargs | {"learning_starts": 100}
    assert parameters(tried) == parameters(copied)
    assert tried.agent.networks["q"] is q
    assert len(tried.agent.replay) >= 998


@pytest.mark.parametrize("algo", ["auto", "td3"])
def test_a_short_run_is_not_refused_for_a_replay_that_nobody_asked_for(monkeypatch, algo):
    monkeypatch.setattr(machine, "memory_limit", lambda: 400e6)
    monkeypatch.setattr(agent_replay, "memory_limit", lambda: 400e6)
    wide = partial(Sampler, spaces.Box(0, 1, (2_000,)), spaces.Box(-1, 1, (1,)))
    model = rl_training.ManagedAlgorithm(algo=algo, env=wide, total_timesteps=200)
    assert 200 <= model.agent.replay.capacity < 25_000
    with pytest.raises(ConfigError, match="Lower buffer_capacity"):
        rl_training.ManagedAlgorithm(algo=algo, env=wide, algo_kwargs={"buffer_capacity": 10**5})


@pytest.mark.parametrize(
    "env",
    [
        lambda: Drift(continuous=True),
        lambda: Sampler(spaces.Box(0, np.inf, (3,)), spaces.Box(-1, 1, (4,))),
        lambda: Sampler(IMAGE),
        lambda: Sampler(spaces.Box(0, 255, (2, 64, 64), np.uint8)),
        lambda: Sampler(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2,))), masked=True),
    ],
)
def test_it_takes_any_spaces_and_resumes_bit_for_bit(env):
    whole, parted = (Auto(env=env, **SHORT) for _ in "ab")
    again = rl_training.load(parted.learn(100).run_dir, env=env)
    assert type(again) is Auto
    assert same_run(again.learn().run_dir, whole.learn().run_dir)


def test_the_choice_follows_the_budget_and_the_users_keys_but_not_the_name():
    model = Auto(env_id="CartPole-v1", algo_kwargs={"lr_schedule": "constant"})
    model.learn(300)
    twin = Auto(env=lambda: gym.make("CartPole-v1"), total_timesteps=300)
    ours, theirs = model.config.algo_kwargs, twin.config.algo_kwargs
    assert {key for key in ours if ours[key] != theirs[key]} == {"lr_schedule"}
    with pytest.raises(ConfigError, match="tau"):
        Auto(env_id="CartPole-v1", algo_kwargs={"tau": 0.1})


def test_the_command_shows_its_choice_and_goes_on(cli):
    command = ["train", "auto", "CartPole-v1", "--run-dir", "run", "--total-timesteps"]
    assert cli(*command, 150).status == cli(*command, 200).status == 0
    assert "algo: c51" in Path("run/config.yaml").read_text()
    assert "algo: sac" in cli("config", "auto", "Pendulum-v1").out


def test_on_stacked_frames_a_larger_budget_gets_more_replay():
    layout, actions = ObsLayout(0, (Image((4, 84, 84), 4),)), DiscreteActions(3)
    budgets = (50_000, 1_000_000, 2_000_000, 10_000_000)
    configs = (TrainConfig(algo="auto", total_timesteps=total) for total in budgets)
    found = [apply_recipe(config, Task(layout, actions, None)).algo_kwargs for config in configs]
    assert [keys["buffer_capacity"] for keys in found] == [50_000, 200_000, 400_000, 500_000]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (10, 3)),
        ({"algo_kwargs": {"n_step": 12}}, (None, 12)),
        ({"algo_kwargs": {"n_step": 2, "n_step_start": 4}}, (4, 2)),
        ({"algo_kwargs": {"recurrent": "gru"}}, (None, 3)),
        ({"dataset": "logs.csv", "offline_updates": 100}, (None, 3)),
    ],
)
def test_on_stacked_frames_targets_get_shorter_unless_their_length_is_fixed(fields, expected):
    task = Task(ObsLayout(0, (Image((4, 84, 84), 4),)), DiscreteActions(3), None)
    keys = apply_recipe(TrainConfig(algo="auto", **fields), task).algo_kwargs
    assert (keys.get("n_step_start"), keys["n_step"]) == expected
    assert ("n_step_interval" in keys) == bool(expected[0])
