"""From logs, `auto` takes an action that is proven better, and otherwise stays with the logs."""

import gymnasium
import numpy as np
import onnxruntime
import pytest

import rl_training
from rl_training import Auto, C51Agent, DQNAgent, TD3BCAgent
from rl_training.errors import ConfigError
from tests.helpers import stored_arrays

ROWS = 4_000
OBS = np.random.default_rng(0).uniform(-1, 1, (ROWS + 1, 2)).astype(np.float32)
LEFT = OBS[:-1, 0] < 0
PROBE = np.float32([[x, y] for x in (-0.8, -0.5, 0.5, 0.8) for y in (-0.6, 0, 0.6)])
PROBE_LEFT = PROBE[:, 0] < 0
SMALL = {"hidden_sizes": [32, 32]}


def rarely(share):
    return np.random.default_rng(1).random(ROWS) < share


def auto(actions, rewards, length=100, dataset=None, **keys):
    """`auto`, trained on a log in which no action changes the next observation."""
    ends = np.arange(1, ROWS + 1) % length == 0
    flags = {"terminated": ends & (length == 1), "truncated": ends & (length > 1)}
    np.savez("logs.npz", obs=OBS[:-1], actions=actions, rewards=rewards, next_obs=OBS[1:], **flags)
    keys = {"offline_updates": 1_500, "algo_kwargs": SMALL, "backend": "fused"} | keys
    model = Auto(dataset={"path": "logs.npz"} | (dataset or {}), threads=1, seed=0, **keys)
    model.learn()
    return model


@pytest.mark.parametrize(("unit", "length"), [(1e-4, 100), (1e5, 1)])
def test_a_rare_action_is_taken_where_it_costs_less_and_an_unlogged_one_nowhere(unit, length):
    rare = rarely(0.1)
    costs = np.where(rare, np.where(LEFT, 1, 3), 2)
    model = auto(rare.astype(int), -unit * costs, length, {"num_actions": 3})
    np.testing.assert_array_equal(model.predict(PROBE), PROBE_LEFT)
    masked = model.agent.predict(PROBE, action_mask=np.tile([True, False, True], (len(PROBE), 1)))
    np.testing.assert_array_equal(masked, 0)


def test_a_better_action_is_not_taken_in_states_where_it_was_never_logged():
    rare = rarely(0.2) & LEFT
    np.testing.assert_array_equal(auto(rare.astype(int), 1.0 + rare).predict(PROBE), PROBE_LEFT)


def test_a_few_lucky_rows_prove_nothing():
    lucky = np.arange(ROWS) % 400 == 7
    rewards = np.where(lucky, 1.0, np.random.default_rng(2).normal(0, 1, ROWS))
    np.testing.assert_array_equal(auto(lucky.astype(int), rewards).predict(PROBE), 0)


def test_a_valve_goes_to_a_better_setting_only_in_states_where_that_was_logged():
    rare = rarely(0.2) & LEFT
    valve = np.random.default_rng(2).normal(np.where(rare, 80, 30), 2)
    model = auto(valve, 500.0 + 500 * rare, dataset={"action_low": [0], "action_high": [100]})
    np.testing.assert_allclose(model.predict(PROBE)[:, 0], np.where(PROBE_LEFT, 80, 30), atol=7)


class Paying(gymnasium.Env):
    """Each step is an episode, and pays the number of its action."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.np_random.uniform(-1, 1, 2)), {}

    def step(self, action):
        return self.reset()[0], 1.0 + action, True, False, {}


def test_an_environment_teaches_an_action_that_the_logs_lacked():
    keys = {"env": Paying, "eval_interval": 0, "offline_updates": 300, "total_timesteps": 0}
    keys["algo_kwargs"] = SMALL | {"epsilon_end": 0.1}
    model = auto(np.zeros(ROWS, int), np.ones(ROWS), 1, **keys)
    np.testing.assert_array_equal(model.predict(PROBE), 0)
    model.learn(3_000)
    np.testing.assert_array_equal(model.predict(PROBE), 1)


def logged_agent(kind, **keys):
    rare, ends = rarely(0.2)[:200], np.arange(200) % 20 == 19
    keys |= {"conservative": 0.3} if kind is not TD3BCAgent else {}
    keys = {"follow_evidence": True, "hidden_sizes": [8], "batch_size": 8} | keys
    agent = kind(2, 1 if kind is TD3BCAgent else 2, seed=0, backend="fused", **keys)
    actions = rare - 0.5 if kind is TD3BCAgent else rare.astype(int)
    agent.add_transitions(OBS[:200], actions, 1.0 + rare, OBS[1:201], ends & False, ends)
    return agent


@pytest.mark.parametrize(("kind", "recurrent"), [(C51Agent, "gru"), (TD3BCAgent, None)])
def test_a_saved_agent_goes_on_bit_for_bit(kind, recurrent):
    agent = logged_agent(kind, recurrent=recurrent)
    agent.update(5)
    agent.save("half.safetensors")
    for name, one in (("whole", agent), ("parted", rl_training.load("half.safetensors"))):
        one.update(5)
        one.save(f"{name}.safetensors")
    assert stored_arrays("whole.safetensors") == stored_arrays("parted.safetensors")


def test_the_exported_policy_is_the_one_that_follows_the_evidence(cli):
    rare = rarely(0.1)
    auto(rare.astype(int), 1.0 + rare * np.where(LEFT, 1, -1), 1).save("model")
    assert cli("export", "--checkpoint", "model").status == 0
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": PROBE})
    np.testing.assert_array_equal(actions, PROBE_LEFT)


def test_an_earlier_agent_need_not_have_followed_evidence():
    rare = rarely(0.1)
    keys = {"algo_kwargs": SMALL | {"follow_evidence": False}, "dataset": {"num_actions": 3}}
    earlier = auto(rare.astype(int), 1.0 + rare, **keys)
    np.testing.assert_array_equal(earlier.predict(PROBE), 0)
    earlier.save("earlier.safetensors")
    later = auto(
        rare.astype(int), 1.0 + rare, dataset=keys["dataset"], init_from="earlier.safetensors"
    )
    np.testing.assert_array_equal(later.predict(PROBE), 1)


def test_without_a_penalty_to_lift_the_setting_is_refused():
    with pytest.raises(ConfigError, match=r"follow_evidence.*conservative is 0"):
        DQNAgent(1, 2, follow_evidence=True)
