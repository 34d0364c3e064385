"""Which rewards are scored, and how running statistics are saved and frozen in evaluation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

import rl_training
from rl_training.envs import wrappers
from rl_training.errors import InputError, TrainingError, TrainingWarning
from tests.envs.test_vector import several
from tests.helpers import stored
from tests.run.test_resume import At, assert_same_run
from tests.tasks import Drift

NORMALIZE = ["NormalizeObservation", "NormalizeReward"]
CLIP = {"ClipReward": {"max_reward": 1}}


class Steady(gym.Env):
    """Four steps that pay 100 each."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 100.0, self.steps == 4, False, {}


class Shaping(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, -self.env.steps, *rest


class Centring(gym.ObservationWrapper):
    """It has no switch. `seen` collects its count before each observation."""

    def __init__(self, env, seen=None):
        super().__init__(env)
        self.moments, self.seen = RunningMeanStd(shape=(3,)), [] if seen is None else seen

    def observation(self, obs):
        self.seen.append(self.moments.count)
        self.moments.update(obs[None])
        return obs - self.moments.mean


class Scaling(gym.RewardWrapper):
    def reward(self, reward):
        return np.clip(0.01 * reward, -0.5, 0.5)


class Tiring(gym.RewardWrapper):
    def reward(self, reward):
        return 0.5 * reward - self.env.steps


def paying(function, inner=Steady):
    return lambda: gym.wrappers.TransformReward(inner(), function)


@pytest.mark.parametrize(
    ("env", "names"),
    [
        (Steady, ["NormalizeReward"]),
        (Steady, [CLIP, {"MaxAndSkipObservation": {"skip": 2}}]),
        (Steady, [CLIP, "Bystander"]),
        (paying(np.sign), []),
        (paying(lambda reward: reward / 7), []),
        (lambda: Scaling(Steady()), []),
        (several(Steady), [CLIP, "NormalizeReward"]),
        (lambda: gym.wrappers.vector.TransformReward(several(Steady)(), lambda x: x / 7), []),
    ],
)
def test_rescaled_rewards_are_learned_from_but_not_scored(small, monkeypatch, env, names):
    monkeypatch.setitem(wrappers._WRAPPERS, "Bystander", type("Bystander", (gym.Wrapper,), {}))
    model = small(env=env, wrappers=names, algo_kwargs={"n_step": 1}, backend="torch")
    metrics = model.learn(19).metrics
    assert metrics["eval_return_mean"] == metrics["episode_return_mean"] == 400
    assert not [name for name in metrics if "raw" in name]
    assert 100 not in stored(model.agent)["rewards"]


@pytest.mark.parametrize(
    ("env", "names", "score"),
    [
        (paying(np.negative), [], -400),
        (paying(np.sqrt), ["NormalizeReward"], 40),
        (paying(lambda reward: reward + 1), [], 404),
        (paying(np.negative, lambda: Scaling(Steady())), [], -2),
        (lambda: Tiring(Steady()), [CLIP], 190),
        (Steady, ["Shaping"], -10),
        (lambda: gym.wrappers.vector.TransformReward(several(Steady)(), np.negative), [], -400),
    ],
)
def test_a_wrapper_that_defines_the_task_is_scored_with_the_raw_return_beside(
    small, monkeypatch, env, names, score
):
    monkeypatch.setitem(wrappers._WRAPPERS, "Shaping", Shaping)
    metrics = small(env=env, wrappers=names, backend="torch").learn(19).metrics
    assert metrics["eval_return_mean"] == metrics["episode_return_mean"] == score
    assert metrics["eval_raw_return_mean"] == metrics["episode_raw_return_mean"] == 400


def test_an_eval_env_is_scored_as_it_is_wrapped_but_for_clipping(small):
    def eval_env():
        return gym.wrappers.ClipReward(gym.wrappers.TransformReward(Steady(), np.sqrt), 0, 1)

    assert small(env=Steady, eval_env=eval_env).evaluate()["eval_return_mean"] == 40


@pytest.mark.parametrize(
    "fields",
    [
        {"env": Drift, "wrappers": NORMALIZE, "num_envs": 2},
        {"env": several(Drift), "wrappers": NORMALIZE},
        {"env": lambda: Centring(Drift())},
    ],
    ids=["separate", "vector", "own"],
)
def test_running_statistics_resume_exactly_and_evaluate_alike(small, fields):
    whole, parted = (small(log_interval=1, **fields) for _ in "ab")
    expected = whole.learn()
    for step in (1, 53):
        parted = rl_training.load(parted.learn(callbacks=[At(step)]).run_dir, env=fields["env"])
    assert_same_run(parted.learn(), expected)
    best = rl_training.load(expected.best_checkpoint_path, env=fields["env"])
    scores = [best.evaluate()["eval_return_mean"] for _ in range(2)]
    assert scores == [expected.metrics["best_eval_return"]] * 2


def test_evaluation_has_the_statistics_of_training_and_leaves_them(small):
    training, evaluation = (gym.wrappers.NormalizeObservation(Drift()) for _ in "ab")
    small(env=lambda: training, eval_env=lambda: evaluation).learn(30)
    assert evaluation.obs_rms.count == training.obs_rms.count > 30
    np.testing.assert_array_equal(evaluation.obs_rms.var, training.obs_rms.var)


def test_a_wrapper_without_a_switch_does_not_drift(small):
    training, seen = Centring(Drift()), []
    small(env=lambda: training, eval_env=lambda: Centring(Drift(), seen)).learn(30)
    assert set(seen) == {training.moments.count}


def test_statistics_go_on_where_episodes_are_not_replayed(small):
    first, second = (gym.wrappers.NormalizeReward(Drift()) for _ in "ab")
    folder = small(env=lambda: first, restore_env=False, eval_interval=0).learn(30).run_dir
    rl_training.load(folder, env=lambda: second).learn(40)
    assert second.return_rms.count == pytest.approx(40, abs=0.01)


@pytest.mark.parametrize("keys", [("env", "eval_env"), ("eval_env", "env")])
def test_evaluation_with_other_statistics_than_training_is_refused(small, keys):
    envs = Drift, lambda: gym.wrappers.NormalizeObservation(Drift())
    with pytest.raises(InputError, match=r"inputs that it learned on.*NormalizeObservation"):
        small(**dict(zip(keys, envs, strict=True))).evaluate()


class Peak(gym.ObservationWrapper):
    """Statistics under a name of its own."""

    def __init__(self, env):
        super().__init__(env)
        self.peak = np.zeros(3)

    def observation(self, obs):
        if getattr(self, "update_running_mean", True):
            self.peak = np.maximum(self.peak, abs(obs))
        return obs / (1 + self.peak)


class SwitchedPeak(Peak):
    update_running_mean = True


class Smoothing(gym.ObservationWrapper):
    """It forgets at each reset."""

    def reset(self, **arguments):
        self.level = np.zeros(3)
        return super().reset(**arguments)

    def observation(self, obs):
        self.level = (self.level + obs) / 2
        return self.level


class HiddenPeak(Peak):
    """It cannot be tried without its environment."""

    def observation(self, obs):
        return super().observation(self.env.position)


@pytest.mark.parametrize("kind", [Peak, SwitchedPeak])
def test_statistics_under_any_name_are_frozen_in_evaluation(small, kind):
    training, evaluation = kind(Drift()), kind(Drift())
    model = small(env=lambda: training, eval_env=lambda: evaluation)
    model.learn(5)
    np.testing.assert_array_equal(evaluation.peak, training.peak)
    with pytest.raises(InputError, match=f"applies {kind.__name__}, whose running statistics"):
        model.predict([0, 0, 0])


def test_a_memory_of_one_episode_is_not_taken_for_statistics(small):
    model = small(env=lambda: Smoothing(Drift()))
    model.learn(5)
    assert model.predict([0, 0, 0]) in (0, 1)


def test_statistics_that_cannot_be_found_are_reported(small):
    with pytest.warns(TrainingWarning, match="Peak seems to keep running statistics") as caught:
        small(env=lambda: HiddenPeak(Drift())).learn(80)
    assert len(caught) == 1


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeReward, Centring])
def test_such_wrappers_inside_a_vector_environment_are_refused(small, wrapper):
    with pytest.raises(InputError, match=f"copies have the wrapper {wrapper.__name__}"):
        small(env=several(lambda: wrapper(Drift())))


class ByMethod(Steady):
    def action_masks(self):
        return np.arange(2) == self.steps % 2

    def step(self, action):
        assert action == self.steps % 2
        return super().step(action)


def test_an_action_masks_method_is_obeyed_or_refused(small):
    assert small(env=ByMethod).learn(40).metrics["eval_return_mean"] == 400
    with pytest.raises(TrainingError, match=r"action_masks\(\) cannot be obeyed"):
        small(env=several(ByMethod)).learn()
