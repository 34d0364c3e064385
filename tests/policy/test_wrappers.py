"""What a policy cannot hold is refused by name, and all else meets the bare environment."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training.envs import wrappers
from rl_training.errors import ConfigError, InputError
from tests.agents.test_hindsight import Bits
from tests.envs.test_vector import several
from tests.helpers import stored
from tests.tasks import Drift

RESCALE = {"RescaleObservation": {"min_obs": -1.0, "max_obs": 1.0}}
RESCALE_ACTION = {"RescaleAction": {"min_action": -1.0, "max_action": 1.0}}
STACK = {"FrameStackObservation": {"stack_size": 2}}

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered by casting")


class Heater(gym.Env):
    observation_space = spaces.Box(273, 373, (2,))
    action_space = spaces.Box(0, 10_000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(305, 325, 2), 0
        return np.float32(self.state), {}

    def step(self, action):
        self.state[0] += (290 + 0.005 * action[0] - self.state[0]) / 10
        self.steps += 1
        return np.float32(self.state), -abs(np.diff(self.state)[0]), False, self.steps == 10, {}


def thermostat(obs):
    return np.float32([np.clip(5_000 + 400 * (obs[1] - obs[0]), 0, 10_000)])


def played(policy, episodes=3):
    env, total = Heater(), 0
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, _, ended, _ = env.step(policy(obs, env.steps == 0))
            total += reward / episodes
    return total


@pytest.mark.parametrize(
    "fields",
    [
        {"env": Heater, "num_envs": 2},
        {"env": Heater, "subprocess_envs": True},
        {"env": several(Heater), "eval_env": Heater},
    ],
    ids=["in turn", "subprocess", "vector"],
)
def test_predict_on_the_bare_environment_gets_the_score(small, fields):
    model = small("td3", wrappers=[RESCALE, "NormalizeObservation", RESCALE_ACTION], **fields)
    model.learn(40)
    score = model.evaluate(num_episodes=3, seed=0)["eval_return_mean"]
    assert played(lambda obs, _: model.predict(obs)) == pytest.approx(score, rel=1e-4)


def test_a_stack_of_an_array_that_is_overwritten_holds_different_frames(small):
    model = small(env=Drift, wrappers=[STACK], algo_kwargs={"n_step": 1})
    model.learn(10)
    older, newer = np.split(stored(model.agent)["next_obs"], 2, axis=1)
    assert (older != newer).all()


class Doubling(gym.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


class Meddling(gym.Wrapper):
    """Nothing but its steps shows what it does."""

    def __init__(self, env, what):
        super().__init__(env)
        self.what = what

    def step(self, action):
        obs, *rest = self.env.step(action * (0.5 if self.what == "commands" else 1))
        obs += self.what == "readings"
        return obs, *rest


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for kind in (Doubling, Meddling):
        monkeypatch.setitem(wrappers._WRAPPERS, kind.__name__, kind)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"wrappers": ["Doubling"]}, "Doubling"),
        ({"wrappers": [{"Meddling": {"what": "readings"}}]}, "Meddling"),
        ({"wrappers": [{"Meddling": {"what": "commands"}}]}, "Meddling"),
        ({"env": lambda: gym.wrappers.NormalizeObservation(Heater())}, "NormalizeObservation"),
    ],
)
def test_what_it_cannot_hold_is_refused_by_name(small, cli, fields, name):
    model = small("td3", backend="torch", **{"env": Heater} | fields)
    model.learn(25)
    for each in (model, rl_training.load(model.save("model"))):
        with pytest.raises(InputError, match=name):
            each.predict([300, 310])
    assert model.agent.predict([0, 0]) in Heater.action_space
    pytest.importorskip("onnx")
    outcome = cli("export", "--checkpoint", "model")
    assert (outcome.status, name in outcome.err, Path("policy.onnx").exists()) == (2, True, False)


def test_a_wrapper_that_changes_nothing_is_no_obstacle(small):
    model = small("td3", env=Heater, wrappers=[{"Meddling": {"what": None}}], backend="torch")
    model.learn(25)
    assert model.predict([300, 310]) == model.agent.predict([300, 310])


def test_a_fixed_policy_plays_the_bare_environment(small):
    skip = [{"MaxAndSkipObservation": {"skip": 2}}, {"TimeLimit": {"max_episode_steps": 5}}]
    model = small("td3", env=Heater, wrappers=["NormalizeObservation", RESCALE_ACTION, *skip])
    score = model.evaluate(num_episodes=3, seed=0, policy=thermostat)["eval_return_mean"]
    assert score == pytest.approx(played(lambda obs, _: thermostat(obs)), rel=1e-5)


def test_the_exported_file_fails_on_a_reading_that_predict_refuses(small, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = small("td3", env=Heater, wrappers=[STACK])
    assert cli("export", "--checkpoint", model.save("model")).status == 0
    session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 3), np.float32)
    assert session.run(["action"], {"obs": np.float32([[300, 310]]), "memory": memory})
    for bad in (np.nan, np.inf):
        with pytest.raises(Exception, match="A reading is NaN, infinite"):
            session.run(["action"], {"obs": np.float32([[bad, 310]]), "memory": memory})


class Worsening(Heater):
    """Each episode pays less than the last, so a run's first evaluation is its best."""

    episodes = 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.episodes += self.steps == 1
        return obs, reward - 1_000 * self.episodes, *rest


def test_a_folder_acts_as_its_best_checkpoint_and_learns_from_its_latest(small):
    fields = {"env": Heater, "wrappers": ["NormalizeObservation"], "backend": "torch"}
    fields |= {"eval_env": Worsening}
    whole, parted = (small("td3", **fields) for _ in "ab")
    result, reading = parted.learn(80), [300, 310]
    paths = result.run_dir, result.best_checkpoint_path, result.checkpoint_path
    folder, best, latest = (
        rl_training.load(path, env=Heater, eval_env=Worsening) for path in paths
    )
    assert best.predict(reading) == folder.predict(reading) != latest.predict(reading)
    assert best.evaluate() == folder.evaluate() != latest.evaluate()
    folder.learn(), whole.learn()
    assert folder.predict(reading) == whole.predict(reading)
    edited = rl_training.load(result.run_dir)
    edited.agent.networks["actor"].head.layers[-1].bias.data.fill_(-50)
    assert edited.predict(reading) == 0


def test_a_warm_start_keeps_the_statistics_and_needs_the_same_wrappers(small):
    fields = {"env": Heater, "wrappers": ["NormalizeObservation"], "backend": "torch"}
    earlier = small("td3", **fields)
    earlier.learn(40)
    later = small("td3", init_from=earlier.save("earlier"), **fields)
    assert later.predict([300, 310]) == earlier.predict([300, 310])
    assert later.evaluate() == earlier.evaluate()
    for others in ([], [RESCALE]):
        with pytest.raises(ConfigError, match=r"wrappers \['NormalizeObservation'\], not"):
            small("td3", init_from="earlier", **fields | {"wrappers": others})


@pytest.fixture
def logs():
    rows, env = [], Heater()
    for seed in range(3):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            following, reward, _, ended, _ = env.step(action := thermostat(obs))
            rows.append((obs, action, reward, obs := following, False, ended))
    names = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")
    np.savez(
        "logs.npz",
        **(arrays := dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))),
    )
    return arrays


def test_logs_go_through_the_wrappers(small, logs):
    stack = ["NormalizeObservation", STACK, RESCALE_ACTION, {"ClipReward": {"min_reward": -3}}]
    model = small("td3", {"n_step": 1}, env=Heater, wrappers=stack, dataset="logs.npz")
    seen = np.concatenate([logs["obs"], logs["next_obs"][9::10]])
    rows, scaled = stored(model.agent), (logs["obs"] - seen.mean(0)) / seen.std(0)
    earlier = np.where(np.arange(30)[:, None] % 10, np.roll(scaled, 1, axis=0), scaled)
    np.testing.assert_allclose(rows["obs"], np.hstack([earlier, scaled]), atol=0.02)
    np.testing.assert_allclose(rows["actions"], logs["actions"] / 5_000 - 1, atol=1e-6)
    np.testing.assert_allclose(rows["rewards"], logs["rewards"].clip(min=-3), rtol=1e-6)
    commands = [model.predict(obs, episode_start=not at) for at, obs in enumerate(logs["obs"][:10])]
    np.testing.assert_allclose(
        np.ravel(commands) / 5_000 - 1,
        model.agent.predict(rows["obs"][:10].reshape(-1, 2, 2)).ravel(),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"wrappers": [{"MaxAndSkipObservation": {"skip": 2}}]}, "MaxAndSkip.*several steps"),
        ({"wrappers": [{"Meddling": {"what": "commands"}}]}, "Meddling.*changes the actions"),
        ({"env": lambda: gym.wrappers.NormalizeObservation(Heater())}, "NormalizeObservation"),
        ({"env": lambda: gym.wrappers.RescaleObservation(Heater(), -1, 1)}, "from -1 to 1 there"),
    ],
)
@pytest.mark.usefixtures("logs")
def test_logs_that_cannot_meet_the_environment_are_refused(small, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        small("td3", dataset="logs.npz", **{"env": Heater} | fields)


def test_a_written_dataset_is_of_the_bare_environment(small):
    pytest.importorskip("minari")
    stack = ["NormalizeObservation", STACK, RESCALE_ACTION, "NormalizeReward"]
    model = small("td3", env=Heater, wrappers=stack, backend="torch")
    model.learn(25)
    with pytest.raises(InputError, match="Replay holds what NormalizeObservation made"):
        model.save_dataset("replay-v0")
    model.save_dataset("played-v0", num_episodes=2, seed=0)
    rows = stored(small("td3", {"n_step": 1}, env=Heater, dataset="played-v0").agent)
    np.testing.assert_array_equal(rows["obs"][0], Heater().reset(seed=0)[0])
    score = model.evaluate(num_episodes=2, seed=0)["eval_return_mean"]
    assert rows["rewards"].sum() / 2 == pytest.approx(score, rel=1e-4)


class Shifted(gym.Wrapper):
    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return {key: 1 - part for key, part in obs.items()}, info


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: Shifted(Bits()), "wrapper Shifted changes them"),
        (lambda: gym.wrappers.DelayObservation(Bits(), 1), "wrapper DelayObservation changes"),
        (several(lambda: Shifted(Bits())), "wrapper Shifted changes them"),
        (lambda: gym.wrappers.NormalizeReward(Bits()), "wrapper NormalizeReward rescales"),
        (lambda: gym.vector.AsyncVectorEnv([Bits]), "AsyncVectorEnv keeps its copies"),
    ],
)
def test_hindsight_refuses_goals_that_compute_reward_would_misread(small, env, cause):
    with pytest.raises(ConfigError, match=cause):
        small(env=env, algo_kwargs={"hindsight": True})


def test_hindsight_takes_a_wrapper_that_leaves_the_goals_alone(small):
    def env():
        return gym.wrappers.TimeAwareObservation(gym.wrappers.TimeLimit(Bits(), 9), flatten=False)

    model = small(env=env, algo_kwargs={"hindsight": True, "buffer_capacity": 200})
    model.learn(15)
    assert len(model.agent.replay) > 15 * 3
