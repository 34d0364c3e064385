"""Training, `predict`, a loaded file and ONNX give the same commands on the bare readings.

Each case draws spaces, a stack of wrappers, an algorithm and its timing from its seed.
"""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training.export.graph import input_name
from rl_training.spaces.nesting import parts_of
from rl_training.spaces.observations import observations_for
from tests.helpers import ALGORITHMS, has_setting, is_continuous

STEPS = 7  # in an episode

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered by casting")


class Plant(gym.Env):
    """Random readings. `log` gets a list for each episode, of each reading and its command."""

    def __init__(self, observation_space, action_space, log):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.log = log

    def _read(self):
        self.obs = self.observation_space.sample()
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.log.append([])
        return self._read(), {}

    def step(self, action):
        self.log[-1].append((self.obs, np.array(action)))
        return self._read(), float(self.np_random.normal()), False, False, {}


def _box(rng, shape):
    size = 10.0 ** rng.integers(-3, 5, shape)
    low = size * rng.uniform(-3, 3, shape)
    dtype = rng.choice([np.float32, np.float64])
    return spaces.Box(low.astype(dtype), (low + size).astype(dtype), dtype=dtype)


def _observations(rng):
    vector, room = _box(rng, (3,)), spaces.Discrete(3, start=-1)
    options = [
        vector,
        vector,
        _box(rng, (2, 2)),
        spaces.Box(0, 255, (6, 6, 3), np.uint8),
        spaces.Tuple([room, vector, spaces.MultiBinary(2)]),
        spaces.Dict([("z", vector), ("room", room), ("gears", spaces.MultiDiscrete([2, 3]))]),
    ]
    return options[rng.integers(len(options))]


def _wrappers_for(rng, env):
    """Those that Gymnasium can put on it."""
    space = env.observation_space
    padding = str(rng.choice(["reset", "zero"]))
    found = [
        {"FrameStackObservation": {"stack_size": int(rng.integers(1, 4)), "padding_type": padding}},
        {"DelayObservation": {"delay": int(rng.integers(3))}},
        {"FlattenObservation": {}},
        {"ClipReward": {"max_reward": 0.5}},
    ]
    if "time" not in getattr(space, "keys", list)():
        flatten, normalize = rng.random(2) < 0.5
        keys = {"flatten": bool(flatten), "normalize_time": bool(normalize)}
        found.append({"TimeAwareObservation": keys})
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.keys()) if isinstance(space, spaces.Dict) else list(range(len(space)))
        kept = [keys[at] for at in rng.permutation(len(keys))[:2]]
        found += [{"FilterObservation": {"filter_keys": kept}}] * 2
    else:
        found += [{"NormalizeObservation": {}}] * 2 + [{"MaxAndSkipObservation": {"skip": 2}}]
        if space.dtype.kind == "f" and space.is_bounded():
            found += [{"RescaleObservation": {"min_obs": -1.0, "max_obs": 2.0}}] * 3
    if isinstance(env.action_space, spaces.Box):
        found += [{"RescaleAction": {"min_action": -1.0, "max_action": 3.0}}] * 2
    return found


def drawn(seed):
    rng, algo = np.random.default_rng(seed), ALGORITHMS[seed % len(ALGORITHMS)]
    choices = [spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3])]
    actions = _box(rng, (2,)) if is_continuous(algo) else choices[rng.integers(2)]
    observations, log, wrappers = _observations(rng), [], []

    def make():
        return gym.wrappers.TimeLimit(Plant(observations, actions, log), STEPS)

    env = make()
    for _ in range(rng.integers(1, 5)):
        options = _wrappers_for(rng, env)
        ((name, keys),) = (wrapper := options[rng.integers(len(options))]).items()
        env = getattr(gym.wrappers, name)(env, **keys)
        wrappers.append(wrapper)
    settings = {"recurrent": "gru"} if has_setting(algo, "recurrent") and seed % 5 == 0 else {}
    if seed % 7 < 3 and not observations_for(env.observation_space).layout.images:
        settings["history"] = 3
    if seed % 7 in (2, 3, 4):
        settings["action_repeat"] = 3
    return algo, settings, make, wrappers, log


def commands_of(predict, episodes):
    return [
        predict(obs, episode_start=step == 0)
        for episode in episodes
        for step, (obs, _) in enumerate(episode)
    ]


def onnx_predict(session):
    carried = {}
    inputs = {each.name: each for each in session.get_inputs()}
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(uint8)": np.uint8}

    def predict(obs, episode_start):
        if episode_start and "memory" in inputs:
            carried["memory"] = np.zeros((1, inputs["memory"].shape[1]), np.float32)
        named = {input_name(place): part for place, part in parts_of(obs).items()}
        feed = {k: np.array([x], types[inputs[k].type]) for k, x in named.items() if k in inputs}
        action, *next_memory = session.run(
            ["action", *["next_memory"] * len(carried)], feed | carried
        )
        carried.update(zip(carried, next_memory, strict=True))
        return action[0]

    return predict


def assert_same_commands(found, episodes, space):
    sent = np.array([command for episode in episodes for _, command in episode], float)
    assert len(sent) == len(episodes) * STEPS > 0
    width = space.high - space.low if isinstance(space, spaces.Box) else 1
    np.testing.assert_allclose((np.array(found) - sent) / width, 0, atol=2e-4)


def trained(small, seed):
    """A model, and the episodes that its last evaluation scored."""
    algo, settings, make, wrappers, log = drawn(seed)
    fields = {"backend": "torch", "total_timesteps": 30, "eval_episodes": 3}
    model = small(algo, settings, env=make, wrappers=wrappers, **fields)
    model.learn()
    return model, log[-3:], make().action_space


@pytest.mark.parametrize("seed", range(72))
def test_predict_and_a_loaded_file_give_the_commands_that_were_scored(small, seed):
    model, episodes, space = trained(small, seed)
    for each in (model, rl_training.load(model.save("model"))):
        assert_same_commands(commands_of(each.predict, episodes), episodes, space)


@pytest.mark.parametrize("seed", range(72))
def test_onnx_gives_the_commands_that_were_scored(small, cli, seed):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, episodes, space = trained(small, seed)
    outcome = cli("export", "--checkpoint", model.save("model"))
    assert outcome.status == 0, outcome.err
    predict = onnx_predict(onnxruntime.InferenceSession("policy.onnx"))
    assert_same_commands(commands_of(predict, episodes), episodes, space)


@pytest.mark.parametrize("seed", [n for n in range(72) if ALGORITHMS[n % 12] in ("dqn", "td3")])
def test_training_sends_the_commands_of_predict(small, seed):
    """With no exploration and no update. Running statistics would move with each step."""
    algo, settings, make, wrappers, log = drawn(seed)
    wrappers = [each for each in wrappers if "NormalizeObservation" not in each]
    settings |= {"noise_std": 0} if is_continuous(algo) else {"epsilon_end": 0}
    settings |= {"learning_starts": 1_000, "normalize_obs": False}
    fields = {"env": make, "wrappers": wrappers, "backend": "torch", "eval_interval": 0}
    model = small(algo, settings, init_from=small(algo, settings, **fields).save("first"), **fields)
    model.learn(2 * STEPS)
    episodes = [episode for episode in log if len(episode) == STEPS]
    assert_same_commands(commands_of(model.predict, episodes), episodes, make().action_space)
