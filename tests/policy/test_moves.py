"""`max_action_change` and `action_travel`, as the environment sees them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl_training import Auto
from rl_training.errors import CheckpointError, ConfigError, InputError
from tests.helpers import ALGORITHMS, is_continuous, stored
from tests.tasks import MIXED, Sampler

VECTOR = spaces.Box(-1, 1, (2,))
BOX = spaces.Box(np.float32([1000, -3]), np.float32([1010, 5]))


class Watched(Sampler):
    def __init__(self, episodes, actions=BOX):
        super().__init__(VECTOR, actions)
        self.episodes = episodes

    def reset(self, **arguments):
        self.episodes.append(own := [])
        self.commands = own
        return super().reset(**arguments)

    def step(self, action):
        self.commands.append(np.array(action["valves"] if isinstance(action, dict) else action))
        return super().step(action)


def moves(episodes):
    return np.vstack([np.abs(np.diff(np.array(x, float), axis=0)) for x in episodes if x])


CASES = [(algo, {}, {}) for algo in filter(is_continuous, ALGORITHMS)]
CASES += [("sac", {"action_repeat": 2, "recurrent": "gru"}, {"num_envs": 3})]
CASES += [("td3", {}, {"wrappers": [{"RescaleAction": {"min_action": 0.0, "max_action": 1.0}}]})]


@pytest.mark.parametrize(("algo", "keys", "fields"), CASES)
def test_the_bound_holds_in_warm_up_exploration_evaluation_and_predict(small, algo, keys, fields):
    episodes = []
    model = small(algo, keys, env=lambda: Watched(episodes), max_action_change=[0.3, 1], **fields)
    model.learn()
    for greedy in (True, False):
        readings = np.random.default_rng(0).normal(size=(40, 2)) * 30
        ask = [{"deterministic": greedy, "episode_start": not at} for at in range(40)]
        episodes.append([model.predict(obs, **how) for obs, how in zip(readings, ask, strict=True)])
    assert (moves(episodes).max(0) <= [0.3, 1]).all()
    assert (moves(episodes).max(0) > [0.25, 0.8]).all()
    assert np.ptp([episode[0][0] for episode in episodes if episode]) > 3  # the first is free


@pytest.mark.parametrize(
    ("actions", "bound", "most"),
    [
        (spaces.Box(0, 20, (2,), np.int64), 2.7, [2, 2]),
        (BOX, [None, 0.5], [10, 0.5]),
        (MIXED, {"valves[1]": 4}, [50, 4]),
        (MIXED, {"valves": 4}, [4, 4]),
    ],
)
def test_each_action_has_its_own_bound(small, actions, bound, most):
    episodes = []
    model = small("sac", env=lambda: Watched(episodes, actions), max_action_change=bound)
    model.learn()
    assert (moves(episodes).max(0) <= most).all()
    assert (moves(episodes).max(0) > 0.7 * np.array(most)).all()


def test_replay_holds_the_choice_within_the_window_and_the_network_sees_the_last_action(small):
    box = spaces.Box(0, 10, (1,))
    model = small("td3", {"n_step": 1}, env=lambda: Sampler(VECTOR, box), max_action_change=2)
    model.agent.start([0, 0])
    for applied in (7.5, 8.5, 10, 7):
        model.agent.step(0.0, [0, 0], applied_action=[applied])
    replay = stored(model.agent)
    np.testing.assert_allclose(replay["actions"][:, 0], [0.5, 0.5, 1, -2], atol=1e-4)
    np.testing.assert_allclose(replay["next_obs"][:, -1], [0.5, 0.7, 1, 0.4], atol=1e-6)


class Chase(gymnasium.Env):
    """The action should follow a target that jumps. Moves of 0.25 need 4 steps, and lose 1.5."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0, 0]), {}

    def step(self, action):
        error, self.time = abs(action[0] - (self.time >= 5)), self.time + 1
        obs = np.float32([self.time >= 5, self.time / 10])
        return obs, -error, self.time == 10, False, {}


def test_the_learner_plans_for_the_bound():
    """Setting off before the jump loses only 1."""
    model = Auto(env=Chase, max_action_change=0.25, total_timesteps=6_000, eval_interval=0)
    model.learn()
    assert -1.2 < model.evaluate()["eval_return_mean"] <= -1


@pytest.mark.parametrize("vector", [False, True])
def test_travel_is_the_sum_of_moves_as_shares_of_the_ranges(small, vector):
    episodes, ended = [], []

    def make():
        if not vector:
            return Watched(episodes)
        return gymnasium.vector.SyncVectorEnv([lambda: Watched(episodes)] * 2)

    class Listener:
        def on_episode_end(self, model, metrics):
            ended.append(metrics["episode_action_travel"])

    keys = {"info_keys": {"action_travel": "sum"}, "eval_interval": 0}
    small("td3", env=make, **keys).learn(callbacks=Listener())
    expected = [(moves([x]) / [10, 8]).sum() for x in episodes if x]
    assert len(ended) > 10
    assert all(np.isclose(travel, expected, atol=1e-4).any() for travel in ended)


@pytest.mark.parametrize(
    ("algo", "fields", "message"),
    [
        ("dqn", {"max_action_change": 1}, "max_action_change needs continuous actions"),
        ("dqn", {"limits": {"action_travel": 1}}, "action_travel, which needs continuous"),
        ("td3", {"max_action_change": [1, 2, 3, 4]}, "has 4 entries"),
        ("td3", {"max_action_change": 0}, "must be above 0"),
        ("td3", {"max_action_change": 1e-9}, "too small a move"),
        ("td3", {"max_action_change": {"valve": 1}}, "no continuous action"),
    ],
)
def test_bad_bounds_are_refused(small, algo, fields, message):
    with pytest.raises(ConfigError, match=message):
        small(algo, **fields)


def test_what_would_mix_moves_with_actions_is_refused(small):
    free = small("td3", {"buffer_capacity": 200}, env=lambda: Watched([]))
    free.learn(20)
    with pytest.raises(ConfigError, match="another max_action_change"):
        small("td3", env=lambda: Watched([]), init_from=free.save("free"), max_action_change=1)
    with pytest.raises(InputError, match="The logs move further than max_action_change"):
        small("td3", env=lambda: Watched([]), dataset=free.save_dataset("a"), max_action_change=1)
    (bound := small("td3", max_action_change=0.1)).learn(20)
    with pytest.raises(CheckpointError, match="another max_action_change"):
        small("td3").agent.load(bound.save("bound"))
    with pytest.raises(InputError, match="replay holds moves"):
        bound.save_dataset("b")
