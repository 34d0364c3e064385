"""What `auto` finds in its warm-up, and how the run goes on from there."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from benchmarks.hidden_velocity import angle_only
from benchmarks.plants.models import PLANTS
from rl_training import Auto, ManagedAlgorithm
from rl_training.analysis.results import load_results
from rl_training.errors import TrainingWarning
from tests.helpers import parameters, same_run, stored
from tests.run.test_resume import At
from tests.tasks import Cue, Drift

QUICK = {"eval_interval": 0, "backend": "torch", "threads": 1}


def surveyed(env, total=15_000, **fields):
    """A model that has just surveyed its warm-up."""
    model = Auto(env=env, total_timesteps=total, **QUICK | fields)
    model.learn(model.agent.settings.learning_starts)
    return model


class Pipe(gym.Env):
    """The first reading follows the action of `delay` steps ago. The others are noise."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (5,)), spaces.Discrete(2)

    def __init__(self, delay, limit=400, masked=False):
        self.delay, self.limit = delay, limit
        self.info = {"cost": 1.0} | ({"action_mask": np.int8([1, 1])} if masked else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sent = [0] * self.delay
        return np.zeros(5, np.float32), self.info

    def step(self, action):
        self.sent.append(action)
        obs = np.float32([self.sent[-1 - self.delay], *self.np_random.normal(size=4)])
        return obs, float(obs[0]), False, len(self.sent) == self.delay + self.limit, self.info


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "FrozenLake-v1"]
)
def test_a_fully_observed_task_keeps_its_timing(name):
    settings = surveyed(partial(gym.make, name)).agent.settings
    assert (settings.history, settings.action_repeat) == (0, 1)


@pytest.mark.parametrize(
    ("env", "history", "reason"),
    [
        (angle_only, 4, "Earlier observations explain"),
        (Cue, 4, "of the rewards"),
        (partial(Pipe, 40), 80, "An action shows 40 steps later"),
        (PLANTS["HiddenLoad"], 32, "Earlier actions explain"),
        (PLANTS["NoisyLevel"], 32, "A feature is noisy"),
    ],
)
def test_it_takes_history_where_the_past_tells_more_and_says_why(env, history, reason, caplog):
    caplog.set_level("INFO", "rl_training")
    model = surveyed(env)
    assert model.config.algo_kwargs["history"] == model.agent.settings.history == history
    (folder,) = Path("runs").iterdir()
    findings = json.loads((folder / "metadata.json").read_text())["auto"]["findings"]
    (said,) = [line for line in findings if reason in line]
    assert f"history: {history}" in said
    assert said in caplog.messages
    assert f"history: {history}" in (folder / "config.yaml").read_text()


def test_a_slow_task_gets_held_actions_and_a_late_payoff_a_long_horizon():
    late, regulator = (
        surveyed(PLANTS[name], 100_000).agent.settings for name in ("LatePayoff", "FastSampling")
    )
    assert 8 <= late.action_repeat <= 14
    assert late.action_repeat / (1 - late.gamma) == pytest.approx(1_440, rel=0.01)
    assert regulator.action_repeat >= 10
    assert regulator.action_repeat / (1 - regulator.gamma) < 1_000


class Cart(gym.Env):
    """It moves a metre left or right, or stays, and pays its distance from 0."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position, self.steps = 5, 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position, self.steps = self.position + action - 1, self.steps + 1
        return np.float32([self.position]), -abs(self.position), False, self.steps == 2_000, {}


def test_a_slow_feature_that_needs_exact_moves_gets_no_held_actions():
    assert surveyed(Cart, 100_000).agent.settings.action_repeat == 1


def test_the_horizon_follows_a_time_limit_that_is_not_declared():
    assert surveyed(partial(Pipe, 0, limit=50)).agent.settings.gamma == 1 - 1 / 50


def test_noise_stays_wide_and_held_only_where_random_actions_find_no_rewards():
    envs = (partial(gym.make, name) for name in ("Pendulum-v1", "MountainCarContinuous-v0"))
    found = [surveyed(env).agent.settings for env in envs]
    assert [(each.noise_repeat, each.max_std) for each in found] == [(1, 0.35), (100, None)]


def test_only_episodes_that_terminate_make_the_critics_pessimistic_and_returns_longer():
    envs = (partial(Drift, continuous=True), partial(Drift, continuous=True, limit=None))
    found = [surveyed(env).agent.settings for env in envs]
    assert [(each.pessimism, each.n_step) for each in found] == [(1, 3), (0, 1)]


@pytest.mark.parametrize("given", [{"history": 0}, {"recurrent": "gru"}, {"gamma": 0.9}])
def test_the_users_keys_stand_and_keep_their_meaning(given):
    keys = surveyed(PLANTS["FastSampling"], 40_000, algo_kwargs=given).config.algo_kwargs
    assert keys.items() >= given.items()
    assert (keys["action_repeat"] > 1, keys["history"] > 0) == (
        "gamma" not in given,
        "gamma" in given,
    )


@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_run_is_the_one_that_had_those_settings_from_the_start(num_envs):
    env, keys = partial(Pipe, 3, limit=30, masked=True), {"info_fields": ["cost"]}
    found = surveyed(env, num_envs=num_envs, algo_kwargs=keys)
    told = ManagedAlgorithm(found.config, env=env)
    assert found.agent.settings.history
    for model in (found, told):
        model.learn(790)
    assert parameters(found) == parameters(told)
    np.testing.assert_equal(stored(found.agent), stored(told.agent))


@pytest.mark.parametrize("stop", [60, 199, 200, 300])
@pytest.mark.parametrize("holds", [False, True])
def test_a_run_that_stops_in_or_after_its_warm_up_resumes_bit_for_bit(holds, stop):
    env = partial(gym.make, "LatePayoff-v0", 600) if holds else partial(Pipe, 3, limit=30)
    fields = QUICK | {"total_timesteps": 20_000, "num_envs": 1 if holds else 2, "log_interval": 1}
    fields |= {"algo_kwargs": {"learning_starts": 200}, "eval_interval": 340, "eval_episodes": 1}
    whole, parted = (Auto(env=env, **fields) for _ in "ab")
    again = rl_training.load(parted.learn(callbacks=At(stop)).run_dir, env=env)
    assert same_run(*(model.learn(callbacks=At(350)).run_dir for model in (again, whole)))
    assert again.agent.settings.action_repeat > 1 if holds else again.agent.settings.history


def test_a_run_that_was_killed_before_its_first_checkpoint_is_still_autos(cli):
    command = ["train", "auto", "Pendulum-v1", "--run-dir", "run", "--total-timesteps", 101]
    assert cli(*command).status == 0
    shutil.rmtree("run/checkpoints")
    Path("run/metrics.jsonl").write_text("")
    assert "No episode terminated" in cli("resume", "--checkpoint", "run").err


def test_networks_that_the_user_holds_stay_the_agents():
    model = Auto(env=angle_only, total_timesteps=15_000, **QUICK)
    actor = model.agent.networks["actor"]
    with pytest.warns(TrainingWarning, match="Set algo_kwargs.history to 4"):
        model.learn(752)
    assert model.agent.networks["actor"] is actor
    assert (model.agent.settings.history, model.agent.settings.pessimism) == (0, 0)


def test_a_warm_start_keeps_the_timing_and_the_horizon_that_were_found():
    earlier = surveyed(PLANTS["FastSampling"], 40_000)
    again = Auto(env=PLANTS["FastSampling"], init_from=earlier.save("earlier"), **QUICK)
    keys = "history", "action_repeat", "gamma", "n_step"
    found, kept = ([model.config.algo_kwargs[key] for key in keys] for model in (earlier, again))
    assert found == kept
    assert min(found[:2]) > 1


def test_seeds_with_other_findings_are_reported_together():
    for seed, delay in enumerate([20, 30]):
        surveyed(partial(Pipe, delay), seed=seed)
    results = load_results([Path("runs")])[0]
    assert [result.settings["algo_kwargs.history"] for result in results] == [0, 0]
