"""A learner from outside the package that reads `info` and windows of steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rl_training
from rl_training import DQNAgent, ManagedAlgorithm
from rl_training.algorithms import DQNLearner, DQNSettings, Learner, dqn_loss
from rl_training.backends.batches import batches_for
from rl_training.errors import ConfigError, InputError, TrainingError
from rl_training.experiment.registry import AlgorithmSpec, register_algorithm
from rl_training.replay.sampler import Sampler
from tests.agents.test_hindsight import Bits
from tests.helpers import same_run

COSTS, GAMMA = np.array([0.0, 1.0, 0.5, 2.0, 0.0, 1.5, 1.0]), 0.8


class Corridor(gym.Env):
    """Seven states in a row, entered anywhere. Each has its cost, and the last terminates."""

    observation_space, action_space = spaces.Box(0, 1, (7,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(7))
        return np.eye(8, 7, dtype=np.float32)[self.at], {"cost": -100.0}  # of no step

    def step(self, action):
        info, self.at = {"cost": COSTS[self.at], "place": [self.at, -self.at]}, self.at + 1
        info["place"] = np.array(info["place"])
        return np.eye(8, 7, dtype=np.float32)[self.at], 0.0, self.at == 7, False, info


class CostLearner(Learner):
    """Output 0 learns the discounted cost from `info`, and 1 the next five costs from windows."""

    stat_names, default_loss, window_length = ("loss",), dqn_loss, 5

    def build(self, obs, action_size):
        self.net = self.trainable("net", nn.Linear(obs.features, 2, bias=False))

    def outputs(self, obs, noise, memory):
        return self.net.online(obs), None

    def learn(self, batch):
        window, (value, ahead) = batch.window, self.net.online(batch.obs).unbind(1)
        following = self.net.target(batch.next_obs)[:, 0]
        losses = self.loss_fn(value, batch.info["cost"], batch.discounts, following)
        is_whole = (window.valid[-1] == 1) | (window.discounts[-1] == 0)  # or it is still running
        losses = losses + is_whole * (ahead - (window.valid * window.info["cost"]).sum(0)).square()
        self.net.descend((batch.weights * losses).mean(), self.updates)
        self.stats[0] = losses.detach().mean()
        return losses


class Windowed(DQNLearner):
    window_length = 3


@pytest.fixture(autouse=True)
def _registered():
    register_algorithm(AlgorithmSpec("costs", DQNSettings, CostLearner))
    register_algorithm(AlgorithmSpec("windowed", DQNSettings, Windowed))


def model_of(env=Corridor, total=1_500, backend="fused", keys=None, **fields):
    given = {"info_fields": ["cost"], "gamma": GAMMA, "n_step": 2, "learning_starts": 50}
    given |= {"learning_rate": 0.03, "lr_schedule": "linear", "lr_final_fraction": 0.01}
    given |= {"target_update_interval": 20, "buffer_capacity": 500} | (keys or {})
    fields |= {"total_timesteps": total, "eval_interval": total, "eval_episodes": 1, "seed": 0}
    return ManagedAlgorithm(algo="costs", env=env, backend=backend, algo_kwargs=given, **fields)


def vector(mode):
    return lambda: SyncVectorEnv([Corridor] * 3, autoreset_mode=mode)


def as_list(mode):
    return lambda: gym.wrappers.vector.DictInfoToList(vector(mode)())


ENVIRONMENTS = {
    "separate": {"num_envs": 3},
    **{mode.name: {"env": vector(mode)} for mode in AutoresetMode},
    "list": {"env": as_list(AutoresetMode.SAME_STEP)},
}


@pytest.mark.parametrize("kind", ENVIRONMENTS)
def test_it_learns_the_true_costs_compiled(kind):
    model = model_of(**ENVIRONMENTS[kind])
    model.learn()
    assert model.agent.backend == "fused"
    values = model.agent.networks["net"].weight.detach().numpy()
    discounted = [COSTS[at:] @ GAMMA ** np.arange(7 - at) for at in range(7)]
    np.testing.assert_allclose(values[0], discounted, atol=0.03)
    np.testing.assert_allclose(values[1], [COSTS[at : at + 5].sum() for at in range(7)], atol=0.03)


@pytest.mark.parametrize(
    ("kind", "backend"), [("separate", "fused"), ("SAME_STEP", "fused"), ("NEXT_STEP", "torch")]
)
def test_it_resumes_bit_for_bit(kind, backend):
    fields = {
        "total": 200,
        "backend": backend,
        "keys": {"prioritized": True, "buffer_capacity": 90},
    }
    whole = model_of(**ENVIRONMENTS[kind], **fields).learn().run_dir

    class Stop(rl_training.Callback):
        def on_step(self, model, metrics):
            if metrics["total_steps"] in (61, 143):  # in the middle of a round
                model.stop()

    parts = model_of(**ENVIRONMENTS[kind], **fields).learn(callbacks=[Stop()]).run_dir
    for _ in range(2):
        model = rl_training.load(parts, env=ENVIRONMENTS[kind].get("env", Corridor))
        model.learn(callbacks=[Stop()])
    assert model.total_steps == 200
    assert same_run(whole, parts)


def batch_of_all_rows(agent, fixed=False):
    learner, rows = agent.executor.learner, len(agent.replay)
    sampler = Sampler(agent.replay, rows, window_length=learner.window_length)
    sampler.indices[:] = range(rows)
    batches = batches_for(learner, sampler, None, fixed)
    batches.gather()
    return batches.batch()


ENDINGS = st.sampled_from(["", "", "", "terminated", "truncated"])


@settings(max_examples=25)
@given(st.lists(ENDINGS, min_size=1, max_size=25), st.integers(1, 4), st.booleans())
def test_windows_and_sums_match_slicing_the_episodes(endings, n_step, windowed):
    """Step k has the observation k, the reward k, and (k, -k) as its place."""
    keys = {"n_step": n_step, "gamma": 0.5, "info_fields": {"place": 2}, "hidden_sizes": []}
    keys |= {"normalize_obs": False, "normalize_reward": False}
    agent = ManagedAlgorithm(
        algo="windowed" if windowed else "dqn", env=Corridor, backend="torch", algo_kwargs=keys
    ).agent
    k, endings = np.arange(len(endings)), np.array(endings)
    obs, flags = k[:, None].repeat(7, 1), (endings == "terminated", endings == "truncated")
    agent.add_transitions(obs, k % 2, k, obs + 1, *flags, info={"place": np.stack([k, -k], 1)})
    batch, last_steps = batch_of_all_rows(agent), [*np.flatnonzero(endings != ""), k[-1]]
    for first in k:
        rest = k[first : min(last for last in last_steps if last >= first) + 1]
        steps = rest[:n_step]
        total = steps @ 0.5 ** np.arange(len(steps))
        assert batch.rewards[first] == total
        assert batch.info["place"][first].tolist() == [total, -total]
        assert batch.next_obs[first, 0] == steps[-1] + 1
        assert batch.discounts[first] == 0.5 ** len(steps) * (not flags[0][steps[-1]])
        if windowed:
            window, real = batch.window, rest[:3]
            padded = rest[np.minimum(range(3), len(rest) - 1)]
            assert window.valid[:, first].tolist() == [1] * len(real) + [0] * (3 - len(real))
            assert window.obs[: len(real), first, 0].tolist() == real.tolist()
            assert window.next_obs[:, first, 0].tolist() == (padded + 1).tolist()
            assert window.actions[:, first].tolist() == (padded % 2).tolist()
            assert window.rewards[:, first].tolist() == padded.tolist()
            assert window.info["place"][:, first, 1].tolist() == (-padded).tolist()
            assert window.discounts[:, first].tolist() == (0.5 * ~flags[0][padded]).tolist()


class Frames(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (1, 8, 8), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return np.zeros((1, 8, 8), np.uint8), {}

    def step(self, action):
        self.at += 1
        return np.full((1, 8, 8), self.at, np.uint8), 0.0, False, self.at == 6, {"cost": self.at}


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_windows_hold_images_with_or_without_a_memory(recurrent):
    keys = {"recurrent": recurrent, "info_fields": "cost", "learning_starts": 10, "batch_size": 2}
    keys |= {"sequence_length": 2, "burn_in": 1} if recurrent else {}
    model = ManagedAlgorithm(algo="windowed", env=Frames, eval_interval=0, algo_kwargs=keys)
    model.learn(12)
    assert model.agent.backend == "fused"
    batch = batch_of_all_rows(model.agent, fixed=True)
    window = batch.window
    pixels, next_pixels = (obs[1][:, :, 0, 0, 0].float() for obs in (window.obs, window.next_obs))
    assert torch.equal(next_pixels, window.info["cost"])
    assert torch.equal(window.valid * (pixels + 1), window.valid * next_pixels)
    assert torch.equal(batch.info["cost"], window.info["cost"][0])


def test_relabelled_transitions_keep_their_info():
    class Costly(Bits):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"cost": 1.0}

    keys = {"hindsight": True, "info_fields": ["cost"], "n_step": 3, "gamma": 0.5}
    model = ManagedAlgorithm(algo="dqn", env=Costly, eval_interval=0, algo_kwargs=keys)
    model.learn(40)
    fields, rows = model.agent.replay.fields, len(model.agent.replay)
    assert rows > 100
    np.testing.assert_array_equal(fields.info[:rows, 0], 2 * (1 - fields.discounts[:rows]))


def test_the_step_wise_methods_take_info_and_waiting_steps_are_saved():
    agent = DQNAgent(1, 2, info_fields=["cost"], n_step=2, gamma=0.5)
    agent.start([0])
    agent.step(0, [1], info={"cost": 1})
    agent.save("agent")
    agent = rl_training.load("agent")
    agent.end(0, info={"cost": 4})
    agent.start([0])
    agent.truncate(0, [1], info={"cost": 5})
    agent.start_batch([[0], [0]])
    no = [False, False]
    agent.step_batch([0, 0], [[1], [1]], no, truncated=no, info={"cost": [6, 7]})
    agent.end_batch([0, 0], info=[{"cost": 2}, {"cost": 4}])
    assert agent.replay.fields.info[:7, 0].tolist() == [3, 4, 5, 7, 2, 9, 4]


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (None, "no info was passed"),
        ({"Cost": 1}, r"its keys are \['Cost'\]"),
        ({"cost": np.nan}, "NaN"),
        ({"cost": "high"}, "must be numbers"),
        ({"cost": [1, 2]}, "info_fields={'cost': 2}"),
    ],
)
def test_bad_info_is_refused_and_changes_nothing(info, cause):
    agent = DQNAgent(1, 2, info_fields=["cost"])
    agent.start([0])
    with pytest.raises(InputError, match=cause):
        agent.step(0, [1], info=info)
    agent.step(0, [1], info={"cost": 3})
    assert (agent.total_steps, agent.replay.fields.info[0, 0]) == (1, 3)


@pytest.mark.parametrize("kind", ["separate", "NEXT_STEP"])
def test_a_misspelt_key_stops_the_first_step(kind):
    model = model_of(**ENVIRONMENTS[kind], keys={"info_fields": ["cots"]})
    with pytest.raises(TrainingError, match="info_fields has 'cots'"):
        model.learn()
    assert model.total_steps == 0


def test_a_learner_that_reads_a_key_which_is_not_kept_is_told_so():
    with pytest.raises(TrainingError, match=r"Add 'cost' to it"):
        model_of(keys={"info_fields": []}, backend="auto").learn()


def test_targets_that_get_shorter_are_refused_with_windows():
    with pytest.raises(ConfigError, match=r"n_step_start.* reads windows"):
        model_of(keys={"n_step_start": 4}).learn()
