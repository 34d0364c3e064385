"""`history` and `action_repeat`, against wrappers that do the same in the slow and obvious way."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import DQN, ManagedAlgorithm
from rl_training.agents import DQNAgent, TD3Agent
from rl_training.errors import ConfigError, InputError
from tests.helpers import ALGORITHMS, has_setting, is_continuous, same_run, stored
from tests.tasks import Cue, Drift, Ring, Sampler

SMALL = {"hidden_sizes": [16, 16], "batch_size": 8, "learning_starts": 20}


def traces(observations, actions, constants):
    """What the network should read after each step of an episode."""
    rows = []
    for time, obs in enumerate(observations):
        row = [obs]
        for constant in constants:
            mean_obs, mean_action = observations[0].astype(float), np.zeros(actions.shape[1])
            for earlier in range(time):
                mean_obs += (observations[earlier] - mean_obs) / constant
                mean_action += (actions[earlier] - mean_action) / constant
            row += [obs - mean_obs, mean_action]
        rows.append(np.concatenate(row))
    return np.array(rows)


@pytest.mark.parametrize("continuous", [False, True])
def test_history_is_running_means_at_doubling_time_constants(continuous):
    agent = TD3Agent(2, 2, history=6) if continuous else DQNAgent(2, 3, history=6)
    episodes, expected = np.random.default_rng(0).normal(size=(2, 9, 2)).astype("f") + 50, []
    for observations in episodes:
        actions = [agent.start(observations[0])]
        actions += [agent.step(0.0, obs) for obs in observations[1:-1]]
        agent.truncate(0.0, observations[-1])
        actions = np.array(actions) if continuous else np.eye(3)[actions]
        expected.append(traces(observations, actions, [1, 2, 4, 6]))
    found = stored(agent)
    np.testing.assert_allclose(found["obs"], np.vstack([x[:-1] for x in expected]), atol=1e-5)
    np.testing.assert_allclose(found["next_obs"], np.vstack([x[1:] for x in expected]), atol=1e-5)


def test_an_overload_leaves_no_trace():
    agent = DQNAgent(1, 2, history=1, normalize_obs=True)
    agent.start([1.0])
    for reading in (3e38, -3e38, 1.0, 2.0):
        agent.step(0.0, [reading])
    assert stored(agent)["next_obs"][:, 1].tolist() == [0, 0, 0, 1]


def test_a_hold_is_one_transition_with_the_sums_of_its_steps():
    agent = DQNAgent(1, 1_000, action_repeat=3, gamma=0.5, info_fields=["cost"], seed=0)
    actions = [agent.start([0])]
    actions += [agent.step(2.0**t, [t + 1], info={"cost": 1}) for t in range(7)]
    agent.end(2.0**7, info={"cost": 1})
    found, decisions = stored(agent), actions[::3]
    assert actions == np.repeat(decisions, 3)[:8].tolist()
    assert len(set(decisions)) == 3
    assert (agent.total_steps, found["actions"].tolist()) == (8, decisions)
    assert found["obs"].ravel().tolist() == [0, 3, 6]
    assert found["rewards"].tolist() == [7, 56, 192]
    assert found["discounts"].tolist() == [0.5] * 3
    assert found["dones"].tolist() == [0, 0, 1]
    assert agent.replay.fields.info[:3].ravel().tolist() == [3, 3, 2]


def test_a_hold_that_is_given_up_is_not_lost():
    agent = DQNAgent(1, 2, action_repeat=5)
    agent.start([0])
    agent.step(1.0, [1])
    agent.step(1.0, [2])
    agent.start([7])
    found = stored(agent)
    assert [found[key].item() for key in ("obs", "rewards", "next_obs", "dones")] == [0, 2, 2, 0]


def test_an_applied_action_is_what_is_learned_from_and_the_policy_still_decides():
    agent = TD3Agent(1, 1, action_repeat=3, seed=0)
    actions = [agent.start([0])]
    for step, applied in enumerate([0.5, 0.5, -0.5, 0.25, 0.25, 0.25]):
        actions.append(agent.step(1.0, [step + 1], applied_action=[applied]))
    assert np.flatnonzero(np.diff(np.ravel(actions))).tolist() == [2, 5]
    found = stored(agent)
    assert found["actions"].ravel().tolist() == [0.5, -0.5, 0.25]
    assert found["rewards"].tolist() == [2, 1, 3]


def test_a_held_action_ends_when_a_mask_forbids_it():
    env = partial(Sampler, spaces.Box(0, 1, (2,)), masked=True)  # it checks each action
    model = DQN(env=env, algo_kwargs=SMALL | {"action_repeat": 4}, eval_interval=100)
    assert model.learn(200).metrics["eval_episodes"]
    first = model.predict([0, 0], episode_start=True)
    assert model.predict([1, 1]) == first
    assert model.predict([0, 0], action_mask=np.arange(3) != first) != first


def test_values_are_those_of_the_task_with_held_actions():
    keys = {"action_repeat": 2, "gamma": 0.5, "train_frequency": 2, "target_update_interval": 100}
    model = DQN(env=partial(Ring, limit=20), algo_kwargs=keys, eval_interval=0)
    model.learn(6_000)
    rewards = Ring.REWARDS + np.roll(Ring.REWARDS, -1)
    true = np.linalg.solve(np.eye(4) - 0.5 * np.roll(np.eye(4), 2, axis=1), rewards)
    np.testing.assert_allclose(model.q_values(np.eye(4)), np.c_[true, true], atol=0.05)


def test_history_remembers_a_cue():
    model = DQN(env=Cue, algo_kwargs={"history": 4, "learning_starts": 200}, eval_interval=0)
    model.learn(2_500)
    assert model.evaluate(num_episodes=30)["eval_return_mean"] == 1


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_resumes_bit_for_bit_in_the_middle_of_a_hold(algo):
    keys = SMALL | {"history": 4, "action_repeat": 3}
    if has_setting(algo, "recurrent") and ALGORITHMS.index(algo) % 3 == 0:
        keys["recurrent"] = "gru"
    env = partial(Drift, continuous=is_continuous(algo))
    fields = {"algo": algo, "algo_kwargs": keys, "num_envs": 2, "total_timesteps": 120}
    fields |= {"eval_interval": 1_000, "eval_episodes": 1}
    whole, parted = (ManagedAlgorithm(env=env, **fields) for _ in "ab")

    class Stop(rl_training.Callback):
        def on_step(self, model, metrics):
            if metrics["total_steps"] >= 60 and model.agent.episodes.holds.lengths.all():
                model.stop()

    again = rl_training.load(parted.learn(callbacks=Stop()).run_dir, env=env)
    assert again.total_steps < 120
    assert same_run(again.learn().run_dir, whole.learn().run_dir)


def test_logs_must_hold_their_actions_as_long():
    steps = np.arange(13.0)[:, None]

    def add(actions):
        agent, flags = DQNAgent(1, 2, action_repeat=3, history=1), np.zeros(12)
        agent.add_transitions(steps[:-1], actions, np.ones(12), steps[1:], flags, flags)
        return stored(agent)

    found = add([1, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0])
    assert found["obs"][:, :2].tolist() == [[0, 0], [1, 1], [4, 1], [7, 1], [10, 1]]
    assert found["rewards"].tolist() == [1, 3, 3, 3, 2]
    with pytest.raises(ConfigError, match=r"action_repeat is 3, but the logs change .* in 1\.1 "):
        add([0, 1] * 6)


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="history cannot be used with images"):
        DQNAgent(spaces.Box(0, 255, (10, 10, 3), np.uint8), 2, history=2)
    with pytest.raises(ConfigError, match="action_repeat cannot be used with hindsight"):
        DQNAgent(2, 2, action_repeat=2, hindsight=True)
    (model := DQN(env=Drift, algo_kwargs={"action_repeat": 2}, eval_interval=0)).learn(20)
    with pytest.raises(InputError, match="Give a number of episodes"):
        model.save_dataset("logs")
