"""A run that goes on from logs or an earlier run knows its inputs by name, and by content."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training.errors import ConfigError
from tests.tasks import Bandit, Sampler

SMALL = {"hidden_sizes": [16, 16], "batch_size": 32}


def write_log(actions, rewards=None):
    rng, rows = np.random.default_rng(0), len(actions)
    rewards = rng.random(rows) if rewards is None else rewards
    table = np.c_[rng.normal(size=(rows, 2)), actions, rewards, np.ones(rows)]
    np.savetxt("log.csv", table, "%g", ",", header="speed,angle,action,reward,terminated")


def offline(algo, obs, updates=5, settings=None, **fields):
    return rl_training.ManagedAlgorithm(
        algo=algo,
        dataset={"path": "log.csv", "obs": obs},
        offline_updates=updates,
        algo_kwargs=SMALL | (settings or {}),
        **fields,
    )


def test_parts_of_an_observation_are_matched_by_name():
    write_log(np.arange(60) % 3)
    earlier = offline("dqn", {"angle": ["angle"], "speed": ["speed"]})
    part = spaces.Box(-9, 9, (1,))
    later = rl_training.DQN(
        env=lambda: Sampler(spaces.Dict([("speed", part), ("angle", part)])),
        init_from=earlier.learn().run_dir,
        algo_kwargs=SMALL,
    )
    obs = {"speed": [1.0], "angle": [-2.0]}
    np.testing.assert_array_equal(later.q_values(obs), earlier.q_values(obs))
    assert later.learn(10).metrics["total_steps"] == 10


def test_columns_in_another_order_are_refused():
    write_log(np.arange(60) % 3)
    folder = offline("dqn", ["speed", "angle"]).learn().run_dir
    with pytest.raises(ConfigError, match=r"columns \['speed', 'angle'\] as obs, not \['angle'"):
        offline("dqn", ["angle", "speed"], init_from=folder)


@pytest.mark.filterwarnings("ignore:Nothing to do")
@pytest.mark.parametrize("key", ["dataset", "init_from"])
def test_a_repeated_command_is_refused_once_its_source_has_changed(cli, key):
    def replace_with(seed):
        write_log(np.random.default_rng(seed).integers(2, size=60))
        offline("dqn", ["speed", "angle"], seed=seed).save("earlier")

    keys = {"dataset": {"path": "log.csv", "obs": ["speed", "angle"]}, "offline_updates": 5}
    keys |= {"init_from": "earlier"} if key == "init_from" else {}
    Path("run.json").write_text(json.dumps({"algo": "dqn", "algo_kwargs": SMALL} | keys))
    command = ["train", "--config", "run.json", "--run-dir", "run"]
    replace_with(0)
    assert cli(*command).status == cli(*command).status == 0
    replace_with(1)
    outcome = cli(*command)
    assert (outcome.status, key in outcome.err, "was changed" in outcome.err) == (
        2,
        True,
        True,
    )
    Path("log.csv").unlink(), Path("earlier").unlink()
    assert cli(*command).status == 0


class Aim(gym.Env):
    """The best action equals the observation."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def _draw(self):
        self.target = np.float32(self.np_random.uniform(-0.8, 0.8, 1))
        return self.target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        reward, self.steps = -float(abs(action - self.target)[0]), self.steps + 1
        return self._draw(), reward, False, self.steps == 10, {}


def td7_on(actions, obs):
    keys = SMALL | {"embedding_size": 8, "gamma": 0.5, "learning_rate": 2e-3}
    agent = rl_training.TD7Agent(1, 1, seed=0, noise_std=0, **keys)
    flags = np.ones(len(obs), bool), np.zeros(len(obs), bool)
    agent.add_transitions(obs, actions, -abs(actions - obs)[:, 0], obs, *flags)
    agent.update(800)
    return agent


def test_td7_plays_and_keeps_what_it_learned_from_logs():
    rng = np.random.default_rng(0)
    agent, env = td7_on(rng.uniform(-1, 1, (1_000, 1)), rng.uniform(-0.8, 0.8, (1_000, 1))), Aim()
    action, total = agent.start(env.reset(seed=0)[0]), 0
    for _ in range(9):
        obs, reward, *_ = env.step(action)
        action, total = agent.step(reward, obs), total + reward
    agent.truncate(*env.step(action)[1::-1])
    probes = np.linspace(-0.7, 0.7, 9)[:, None]
    assert max(-total / 9, abs(agent.predict(probes) - probes).mean()) < 0.08


def bandit(actions, best):
    def make():
        env = Bandit(actions, lambda action, rng: -abs(float(np.sum(action)) - best))
        space = spaces.Box(-9, 9, (2,))
        return gym.wrappers.TransformObservation(env, lambda obs: np.float32([0.1, 0.2]), space)

    return make


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("td3", {"embedding_size": 4}),
        ("sac", {"initial_temperature": 0.01}),
        ("td7", {"embedding_size": 4}),
    ],
)
def test_bounds_guessed_from_logs_give_way_to_the_environments(algo, settings):
    logged = np.random.default_rng(0).uniform(-1.5, 0.5, 300)
    write_log(logged, logged)
    earlier, probes = offline(algo, ["speed", "angle"], 100, settings), np.eye(2)
    fields = {"env": bandit(spaces.Box(-2, 2, (1,)), 2), "eval_interval": 0}
    keys = SMALL | settings | {"learning_starts": 32, "learning_rate": 1e-3}
    later = rl_training.ManagedAlgorithm(
        algo=algo, init_from=earlier.learn().run_dir, algo_kwargs=keys, **fields
    )
    if algo != "td7":  # whose newest embedder takes the place of the fixed one
        np.testing.assert_allclose(later.predict(probes), earlier.predict(probes), atol=1e-5)
    later = rl_training.load(later.learn(1_200).run_dir, env=fields["env"])
    assert later.predict([0.1, 0.2]) > 1.5
    third = rl_training.ManagedAlgorithm(
        algo=algo, init_from=later.save("later"), algo_kwargs=keys, **fields
    )
    assert third.predict([0.1, 0.2]) > 1.5


@pytest.mark.parametrize("algo", ["dqn", "rainbow"])
def test_an_action_that_the_logs_lacked_can_still_be_learned(algo):
    write_log(logged := np.arange(300) % 2 + 1, -abs(logged - 3))
    earlier, keys = offline(algo, ["speed", "angle"], 100), SMALL | {"learning_starts": 32}
    later = rl_training.ManagedAlgorithm(
        algo=algo,
        env=bandit(spaces.Discrete(4), 3),
        init_from=earlier.learn().run_dir,
        algo_kwargs=keys | {"epsilon_end": 0.2},
    )
    known = later.q_values([0.1, 0.2])[3 - earlier.agent.actions.size : 3]
    np.testing.assert_allclose(known, earlier.q_values([0.1, 0.2]), atol=1e-5)
    later.learn(800)
    assert later.predict([0.1, 0.2]) == 3


@pytest.mark.parametrize("algo", ["dqn", "auto"])
def test_info_fields_come_from_the_columns_of_a_dataset(cli, algo):
    def write(costs):
        rows = [f"{i},{i % 2},1,1,{cost}" for i, cost in enumerate(costs)]
        Path("log.csv").write_text("\n".join(["speed,action,reward,terminated,cost", *rows]))

    write(costs := np.arange(40) / 4)
    config = {"algo": algo, "dataset": {"path": "log.csv", "obs": ["speed"]}, "offline_updates": 2}
    config["algo_kwargs"] = SMALL | {"info_fields": "cost"}
    Path("run.json").write_text(json.dumps(config))
    train = ["train", "--config=run.json", "--run-dir=run"]
    assert [cli(*train).status, cli(*train).status] == [0, 0]
    replay = rl_training.load("run").agent.replay
    replay.open()
    np.testing.assert_array_equal(replay.fields.info[:40, 0], costs)
    write(costs + 0.125)
    assert "before its dataset was changed" in cli(*train).err
    with pytest.raises(ConfigError, match="info_fields has 'heat'"):
        offline(algo, ["speed"], settings={"info_fields": ["heat"]})
