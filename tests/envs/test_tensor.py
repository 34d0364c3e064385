"""`TensorEnv` as a Gymnasium environment, the tasks that come with it, and users' mistakes."""

import copy
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from rl_training.envs import TensorEnv, tensor_tasks
from rl_training.envs.commands import Commands
from rl_training.errors import InputError, NotCompiledError, TrainingError, TrainingWarning
from rl_training.spaces.actions import actions_for

LINE, PUSH = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (2,))


def reset(n):
    position = torch.rand(n, 2)
    return position, position


def step(position, action):
    position = position + 0.1 * action + 0.01 * torch.randn_like(position)
    return position, position, -position.abs().sum(1), position[:, 0] > 5


def changed(**results):
    """`step`, with some results replaced by functions of the new position."""

    def altered(position, action):
        given = dict(zip(("state", "obs", "reward", "ended"), step(position, action), strict=True))
        return tuple((given | {k: f(given["state"]) for k, f in results.items()}).values())

    return altered


@pytest.mark.filterwarnings("ignore:.*(infinity|normalized)")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "HeatedTank-v0"])
def test_gymnasiums_checker_passes(name):
    check_env(gym.make(f"{tensor_tasks.__name__}:Tensor/{name}").unwrapped)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_each_step_is_gymnasiums(name, backend):
    ours, theirs = gym.make(f"Tensor/{name}"), gym.make(name)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    ours.unwrapped.backend, steps, starts, ends = backend, 0, [], set()
    theirs.action_space.seed(0)
    while steps < 450:
        obs, done = ours.reset(seed=steps)[0], False
        starts.append(np.concatenate([*ours.unwrapped._one.state.values()]))
        theirs.reset()
        while not done:
            theirs.unwrapped.state = np.concatenate(
                [*ours.unwrapped._one.state.values()], dtype=float
            )
            obs, reward, *flags, _ = ours.step(action := theirs.action_space.sample())
            expected = theirs.step(action)
            np.testing.assert_allclose([*obs, reward], [*expected[0], expected[1]], 1e-5, 1e-6)
            assert flags == list(expected[2:4])
            steps, done = steps + 1, any(flags)
        ends.add(tuple(flags))
    bounds = [np.pi, 1] if name == "Pendulum-v1" else 0.05
    assert ends == {(name == "CartPole-v1", name == "Pendulum-v1")}
    assert 0.3 < np.abs(np.array(starts) / bounds).max() <= 1


def test_the_tank_settles_where_its_heat_balances():
    env = tensor_tasks.heated_tank()
    env.reset(seed=0)
    readings = np.array([env.step(np.float32([5e3]))[0] for _ in range(1500)])[300:]
    carried_off = readings[:, 2] * 4186 * (readings[:, 0] - 288)
    assert carried_off.mean() == pytest.approx(5e3, rel=0.05)


class State(NamedTuple):
    position: torch.Tensor
    more: dict


def test_a_nested_state_a_time_limit_info_and_copies():
    def begin(n):
        more = {"a": torch.zeros(n, dtype=torch.int64), "b": torch.ones(n, dtype=torch.int64)}
        return State(torch.rand(n, 2), more), torch.zeros(n, 2)

    def swap(state, action):
        state.position.add_(action)  # its own copy
        position, obs, *outcome = step(state.position, action)
        more = {"b": state.more["a"], "a": state.more["b"]}
        return State(position, more), obs, *outcome, {"a": more["a"]}

    env, found = TensorEnv(begin, swap, LINE, PUSH, max_episode_steps=3), torch.get_rng_state()
    env.reset(seed=1)
    first, twin = env.step(np.float32([0.5, 0])), copy.deepcopy(env)
    ours, its = ([one.step(np.float32([0, 1])) for _ in range(2)] for one in (env, twin))
    assert repr(ours) == repr(its)
    assert [(x[3], x[4]["a"]) for x in (first, *ours)] == [(False, 1), (False, 0), (True, 1)]
    assert torch.equal(found, torch.get_rng_state())
    with pytest.raises(InputError, match="is not in Box"):
        env.step(0.5)


def test_switches_are_compiled_too():
    def flip(state, action):
        return (state := state ^ (action > 0)), state, state.sum(1), state.all(1)

    space, off = spaces.MultiBinary(2), lambda n: (torch.zeros(n, 2, dtype=torch.bool),) * 2
    (env := TensorEnv(off, flip, space, space, backend="fused")).reset()
    obs, *rest = env.step(np.int8([0, 1]))
    assert (obs.dtype, obs.tolist(), rest) == (np.int8, [0, 1], [1, False, False, {}])


calls, total, rng = [], torch.zeros(1), np.random.default_rng(0)
MISTAKES = {
    r"reward with shape \(7, 1\) .* must have shape \(7,\)": changed(reward=lambda x: x[:, :1]),
    r"reward with shape \(\) ": changed(reward=lambda x: x.sum()),
    r"obs with shape \(2, 7\)": changed(obs=lambda x: x.T),
    "reward as float, but it must be a tensor": changed(reward=lambda x: 1.0),
    "terminated as torch.float32": changed(ended=lambda x: x[:, 0]),
    "state as torch.float64 .* first reset returned it as torch.float32": changed(
        state=lambda x: x.double()
    ),
    r"returned \['state\[0\]'\], but the first reset": changed(state=lambda x: (x,)),
    "must return .* returned 3 values": lambda *given: step(*given)[1:],
    "For a time limit, set max_episode_steps": changed(truncated=lambda x: x[:, 0] > 0),
    r"test_tensor.py, line \d+\). Use torch.where": changed(obs=lambda x: x if x[:, 0] > 0 else -x),
    "reward for one copy that depends on the other": changed(reward=lambda x: x[:, 0] - x.mean()),
    r"test_tensor.py:\d+ changes calls": changed(obs=lambda x: calls.append(1) or x),
    r"test_tensor.py:\d+ changes a tensor in place": changed(obs=lambda x: x + 0 * total.add_(1)),
    "changes rng": changed(obs=lambda x: x + rng.random()),
    "another obs when it was called again": changed(obs=lambda x: x + np.random.rand()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_at_once(message):
    with pytest.raises(InputError, match=message):
        TensorEnv(reset, MISTAKES[message], LINE, PUSH)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, step, LINE, PUSH), "reset must be a function"),
        ((reset, step, spaces.Dict(a=LINE), PUSH), "observation_space must be a Box"),
        ((reset, step, spaces.MultiBinary(2), PUSH), "holds whole numbers"),
        ((reset, step, LINE, PUSH, 0), "max_episode_steps"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        TensorEnv(*arguments)


def test_a_branch_on_values_runs_on_torch_with_one_message():
    branching = changed(obs=lambda x: x if (x > 0.9).any() else x.clone())
    env, plain = (TensorEnv(reset, x, LINE, PUSH) for x in (branching, step))
    assert (env.reset(seed=3)[0] == plain.reset(seed=3)[0]).all()
    with pytest.warns(TrainingWarning, match=r"step runs on torch.*test_tensor.py:\d+") as caught:
        seen = [env.step(np.float32([1, 1]))[0] for _ in range(20)]
    assert len(caught) == 1
    np.testing.assert_allclose(seen, [plain.step(np.float32([1, 1]))[0] for _ in seen], 1e-5)
    (env := TensorEnv(reset, branching, LINE, PUSH, backend="fused")).reset()
    with pytest.raises(NotCompiledError, match="in the environment's step"):
        env.step(np.float32([1, 1]))


def test_a_value_that_is_changed_from_outside_takes_effect():
    settings = {"pay": 1.0}
    env = TensorEnv(reset, changed(reward=lambda x: 0 * x[:, 0] + settings["pay"]), LINE, PUSH)
    env.reset(seed=0)
    for settings["pay"] in [1.0] * 300 + [2.0, 3.0, 4.0]:
        assert env.step(np.zeros(2, np.float32))[1] == settings["pay"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (changed(state=lambda x: (x - 0.2).sqrt()), r"NaN in state. Traced back.*sqrt at .*py:\d+"),
        (changed(reward=lambda x: (x[:, 0] - 0.2).log()), "step gave bad data.*reward"),
    ],
)
def test_a_nan_stops_a_run(small, mistake, message):
    model = small("td3", env=lambda: TensorEnv(reset, mistake, LINE, PUSH, 9), num_envs=16)
    with pytest.raises(TrainingError, match=message):
        model.learn()
    assert model.total_steps == 0


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([2, 3]),
        spaces.Box(np.float32([0.1, -7]), np.float32([0.7, 1e4])),
        spaces.Box(-0.3, 1.1, (2, 2), np.float64),
        spaces.Box(0, 9, (2,), np.int64),
    ],
    ids=str,
)
def test_commands_are_what_evaluation_sends(space):
    actions, draw = actions_for(space), np.random.default_rng(0)
    chosen = draw.integers(actions.size, size=(99, 1))
    if actions.continuous:
        chosen = draw.uniform(-1.2, 1.2, (99, actions.size)).clip(-1, 1)
    chosen, out = chosen.astype(np.float32), np.zeros((99, *space.shape), space.dtype)
    Commands(actions, chosen, out).fill()
    assert (out == actions.decode_batch(chosen)).all()
