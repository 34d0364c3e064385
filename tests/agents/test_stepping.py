"""What the step-wise methods store, when they learn, and what they refuse."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl_training import C51Agent, DQNAgent, TD3Agent
from rl_training.errors import InputError, TrainingWarning
from tests.helpers import parameters, stored, stored_arrays
from tests.tasks import Ring


def td3(**kwargs):
    defaults = {"buffer_size": 500, "mini_batch_size": 4, "seed": 0, "device": "cpu"}
    return TD3Agent(1, 1, (4,), (4,), **defaults | kwargs)


def dqn(**kwargs):
    return DQNAgent(
        1, 3, **{"hidden_sizes": [4], "batch_size": 4, "seed": 0, "device": "cpu"} | kwargs
    )


def rows(agent, *names):
    replay = stored(agent)
    return list(zip(*(replay[name].ravel().tolist() for name in names), strict=True))


@pytest.mark.parametrize("make", [td3, dqn])
def test_each_kind_of_ending(make):
    agent = make(gamma=0.5, n_step=2)
    agent.start([0])
    agent.step(1, [1])
    agent.end(2)
    agent.start([10])
    agent.truncate(4, [11])
    agent.start([20])
    agent.step(8, [21], done=True)
    agent.start([30])
    agent.step(16, [31])
    agent.start([40])  # leaves the episode before it unfinished
    assert rows(agent, "obs", "rewards", "dones", "discounts") == [
        (0, 2, 1, 0.25),
        (1, 2, 1, 0.5),
        (10, 4, 0, 0.5),
        (20, 8, 1, 0.5),
        (30, 16, 0, 0.5),
    ]
    assert rows(agent, "next_obs")[2::2] == [(11,), (31,)]
    assert agent.total_steps == 5


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_reset_is_never_a_transition(mode, limit):
    envs = SyncVectorEnv(
        [lambda: Ring(limit=limit)] * 3, autoreset_mode=AutoresetMode[mode.upper()]
    )
    agent = DQNAgent(4, 2, autoreset=mode, seed=0, device="cpu")
    actions, real_steps, waiting = agent.start_batch(envs.reset(seed=0)[0]), 0, np.zeros(3, bool)
    for _ in range(30):
        obs, rewards, terminated, truncated, info = envs.step(actions)
        final = info.get("final_obs")
        actions = agent.step_batch(
            rewards, obs, terminated, truncated=truncated, final_states=final
        )
        ended, real_steps = terminated | truncated, real_steps + 3 - waiting.sum()
        if mode == "next_step":
            waiting = ended
        elif mode == "disabled" and ended.any():
            before, obs = actions, envs.reset(options={"reset_mask": ended})[0]
            actions = agent.start_batch(obs, mask=ended)
            assert (actions == before)[~ended].all()
    replay = stored(agent)
    states = replay["obs"].argmax(1)
    assert agent.total_steps == len(states) == real_steps
    assert (replay["next_obs"].argmax(1) == (states + 1) % 4).all()
    assert (replay["rewards"] == np.take(Ring.REWARDS, states)).all()
    assert (replay["dones"] == ((states == 3) & (limit is None))).all()


def test_batch_endings_and_both_flags():
    agent = dqn()
    agent.start_batch([[0], [1]])
    agent.step_batch([1, 2], [[2], [3]], [True, False], truncated=[True, False])
    agent.truncate_batch([9, 3], [[9], [4]])  # the first row has ended already
    agent.start_batch([[5], [6], [7]])
    agent.end_batch([4, 5, 6])
    assert rows(agent, "obs", "rewards", "dones") == [
        *[(0, 1, 1), (1, 2, 0), (3, 3, 0)],
        *[(5, 4, 1), (6, 5, 1), (7, 6, 1)],
    ]


def test_leaving_out_truncated_warns_once():
    agent = dqn()
    agent.start_batch([[0]])
    with pytest.warns(TrainingWarning, match="truncated") as caught:  # noqa: PT031
        for _ in range(3):
            agent.step_batch([0], [[0]], [False])
    assert len(caught) == 1


def run_rows(agent, n, steps):
    obs, no = np.ones((n, 1)), np.zeros(n, bool)
    agent.start_batch(obs)
    for _ in range(steps // n):
        agent.step_batch(np.ones(n), obs, no, truncated=no)


@pytest.mark.parametrize("n", [1, 2, 4, 7])
def test_clocks_do_not_depend_on_the_number_of_environments(n, backend, monkeypatch):
    agent = td3(update_frequency=3, update_start_size=12, n_step=1, backend=backend)
    run_rows(agent, n, 84)
    assert (agent.total_steps, agent.updates) == (84, 25)

    agent = dqn(train_frequency=3, gradient_steps=2, learning_starts=12, target_update_interval=25)
    copies, learner = [], agent.executor.learner
    monkeypatch.setattr(learner, "sync_targets", lambda: copies.append(agent.total_steps))
    run_rows(agent, n, 84)
    assert (agent.updates, copies) == (50, [25, 50, 75])


def test_actor_and_targets_move_every_policy_delay_updates(backend):
    agent = td3(update_frequency=None, policy_delay=3, update_start_size=1, backend=backend)
    run_rows(agent, 2, 10)
    assert agent.updates == 0
    for update in range(1, 7):
        before = parameters(agent)
        losses = agent.update()
        moved = {name for name, now in parameters(agent).items() if now != before[name]}
        assert moved == ({"critics"} if update % 3 else set(before))
    assert set(losses) == {"critic_loss", "actor_loss", "q_mean"}


def test_logged_steps_form_windows_that_stop_at_gaps():
    agent = td3(action_low=10, action_high=30, n_step=2, discount=0.5)
    obs, next_obs, no = [[0], [1], [2], [7]], [[1], [2], [3], [8]], [False] * 4
    agent.add_transitions(obs, [[10], [20], [25], [30]], [1, 2, 4, 8], next_obs, no, no)
    assert rows(agent, "obs", "actions", "rewards", "next_obs", "discounts") == [
        (0, -1, 2, 2, 0.25),
        (1, 0, 4, 3, 0.25),
        (2, 0.5, 4, 3, 0.5),
        (7, 1, 8, 8, 0.5),
    ]
    assert agent.total_steps == 0


def test_values_can_be_learned_from_logged_steps_alone():
    agent = DQNAgent(1, 1, gamma=0.5, train_frequency=None, target_update_interval=50, seed=0)
    agent.add_transitions([[1]], [0], [1], [[1]], [False], [True])
    agent.update(800)
    assert agent.q_values([1]) == pytest.approx(2, abs=0.02)


def test_the_applied_action_is_the_one_stored():
    agent = td3(action_low=0, action_high=8)
    agent.start([0])
    agent.step(0, [0], applied_action=[6])
    agent.end(0, applied_action=0)
    agent.start_batch([[0], [0]])
    agent.truncate_batch([0, 0], [[0], [0]], applied_actions=[[2], [8]])
    assert rows(agent, "actions") == [(0.5,), (-1,), (-0.5,), (1,)]


@pytest.mark.parametrize("kind", [list, tuple, np.float64, np.float32, torch.tensor])
def test_inputs_of_any_kind_are_copied(kind):
    agent, state = td3(n_step=2), kind([0.5])
    action = agent.start(state)
    chosen = action.copy()
    action += 9
    if not isinstance(state, tuple):
        state[0] = 9
    agent.truncate(torch.tensor(1.0, requires_grad=True), kind([0.25]))
    assert rows(agent, "obs", "actions", "rewards", "next_obs") == [(0.5, chosen[0], 1, 0.25)]


NO = [False, False]
REFUSED = [
    (lambda a: a.step(0, [0]), "step_batch"),
    (lambda a: a.start([0, 0]), "shape"),
    (lambda a: a.start("text"), "numbers"),
    (lambda a: a.start_batch([[0], [np.nan]]), "NaN"),
    (lambda a: a.start_batch([[0]] * 3, mask=[True] * 3), "N is 2"),
    (lambda a: a.step_batch([0] * 3, [[0]] * 3, [False] * 3), "N is 2"),
    (lambda a: a.step_batch([0, np.inf], [[0], [0]], NO, truncated=NO), "infinite"),
    (lambda a: a.step_batch([0, 0], [[0], [1e300]], NO, truncated=NO), "too large"),
    (lambda a: a.step_batch([0, 0], [[0], [0]], [0, 2], truncated=NO), "true or false"),
    (lambda a: a.step_batch([0, 0], [[0], [0]], NO, truncated=[False, True]), "final_states"),
    (lambda a: a.end_batch([0]), r"shape \(2,\)"),
    (lambda a: a.end_batch([0, 0], applied_actions=[[0], [3]]), "outside the bounds"),
    (lambda a: a.add_transitions([[0], [0]], [[0], [0]], [0, np.nan], [[0], [0]], NO, NO), "NaN"),
    (lambda a: a.update(0), "at least 1"),
    (lambda a: a.predict([[0, 0]]), "shape"),
    (lambda a: a.load("missing"), "no checkpoint"),
]


@pytest.mark.parametrize(("call", "cause"), REFUSED)
def test_a_refused_call_leaves_the_agent_as_it_was(call, cause):
    agents = [td3(n_step=3, update_start_size=4, autoreset="same_step") for _ in "ab"]
    for agent in agents:
        run_rows(agent, 2, 10)
    with pytest.raises(InputError, match=cause):
        call(agents[0])
    for agent, name in zip(agents, "ab", strict=True):
        agent.step_batch([1, 1], [[1], [2]], NO, truncated=NO)
        agent.save(name)
    assert stored_arrays("a") == stored_arrays("b")


@pytest.mark.parametrize("ending", [None, "end", "done", "reset"])
def test_steps_need_a_running_episode(ending):
    agent = dqn()
    if ending:
        agent.start([0])
        {
            "end": lambda: agent.end(0),
            "done": lambda: agent.step(0, [0], True),
            "reset": agent.reset,
        }[ending]()
    for call in (lambda: agent.step(0, [0]), lambda: agent.end(0), lambda: agent.end_batch([0])):
        with pytest.raises(InputError, match="Call start"):
            call()


def test_reset_starts_over_and_reset_nets_keeps_the_experience():
    agent = td3(update_start_size=4)
    run_rows(agent, 1, 10)
    before = parameters(agent)
    agent.reset_nets_and_opts()
    now = parameters(agent)
    assert (agent.total_steps, len(agent.replay), agent.updates) == (10, 10, 0)
    assert now["actor"] == now["actor_target"] != before["actor"]
    target = agent.networks["critics_target"]
    assert not target.training
    assert not any(p.requires_grad for p in target.parameters())
    agent.reset()
    assert (agent.total_steps, len(agent.replay)) == (0, 0)
    assert parameters(agent)["critics"] != now["critics"]


def test_returns_outside_the_support_get_one_warning_with_a_range():
    agent, env = C51Agent(4, 2, seed=0, v_min=-10, v_max=10), gym.make("CartPole-v1")
    with pytest.warns(TrainingWarning, match="v_min=-10 and v_max=100") as caught:  # noqa: PT031
        for seed in range(5):
            action, done = agent.start(env.reset(seed=seed)[0]), False
            while not done:
                obs, reward, done, _, _ = env.step(action)
                action = agent.step(reward, obs, done)
    assert len(caught) == 1
