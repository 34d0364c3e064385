import re

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete


def verdicts(outcome):
    return {topic: text.partition(":")[0] for topic, text in outcome.values.items()}


@pytest.mark.parametrize(
    ("env_id", "fitting"), [("CartPole-v1", "c51, dqn"), ("Pendulum-v1", "td3")]
)
def test_a_sound_environment_passes(cli, env_id, fitting):
    outcome = cli("doctor", env_id)
    assert (outcome.status, set(verdicts(outcome).values())) == (0, {"ok"})
    assert fitting in outcome.values["algorithms"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Drift-v0"], set()),
        (["Unseeded-v0"], {"seeding", "exact_resume"}),
        (["Wearing-v0"], {"exact_resume"}),
        (["Sloppy-v0"], {"observations"}),
    ],
)
def test_each_flaw_gets_its_own_warning(cli, arguments, expected):
    outcome = cli("doctor", *arguments, "--set", "env_kwargs.max_episode_steps=50")
    assert {topic for topic, verdict in verdicts(outcome).items() if verdict != "ok"} == expected


def test_an_endless_episode_is_reported(cli):
    outcome = cli("doctor", "Drift-v0", "--set", "env_kwargs.limit=null")
    assert outcome.values["time_limit"].startswith("warning: no time limit")
    assert "had not ended" in outcome.values["time_limit"]


def test_what_would_stop_a_run_is_an_error(cli):
    outcome = cli("doctor", "Drift-v0", "--set", "env_kwargs={fault: nan_obs, fault_at: 40}")
    assert outcome.status == 1
    assert "at step 40" in outcome.values["stepping"]
    assert "NaN" in outcome.values["stepping"]


class Still(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def examined(cli, monkeypatch, *spaces):
    spec = EnvSpec("Still-v0", lambda: Still(*spaces), max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return cli("doctor", spec.id)


def test_each_feature_has_its_own_scale(cli, monkeypatch):
    high = np.array([1, 1e-7, 1, 1e5], np.float32)
    outcome = examined(cli, monkeypatch, Dict(power=Box(-high, high)), Discrete(2))
    said = outcome.values["observation_scale"]
    assert re.findall(r"(obs\S+) is from", said) == ["obs['power'][1]", "obs['power'][3]"]
    assert said.endswith("the features will be standardised")


def test_a_camera_with_continuous_actions_passes_as_it_trains(cli, monkeypatch):
    outcome = examined(cli, monkeypatch, Box(0, 255, (36, 36, 3), np.uint8), Box(-1, 1, (1,)))
    assert (outcome.status, outcome.values["algorithms"]) == (
        0,
        "ok: ddpg, iql, sac, td3, td3_bc, td7",
    )
    assert cli("config", "sac", "Still-v0").status == 0
