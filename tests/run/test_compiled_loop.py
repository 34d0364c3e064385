"""The compiled loop against the same loop in Python, and runs on a `TensorEnv`."""

import logging
import signal
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_training
from rl_training import Callback
from rl_training.algorithms import DQNLearner, DQNSettings
from rl_training.backends import executor
from rl_training.compiler import function
from rl_training.envs import TensorEnv
from rl_training.errors import TrainingError, TrainingWarning
from rl_training.experiment.registry import AlgorithmSpec, register_algorithm
from rl_training.run import collector
from tests.helpers import ALGORITHMS, is_continuous, metric_lines, stored, stored_arrays
from tests.run.test_resume import At
from tests.tasks import MIXED, Costly, Drift, Sampler

_NEVER = 10**9


@pytest.fixture
def compiling(monkeypatch):
    """Sets after how many calls the loop and the shortcuts are compiled."""

    def after(calls):
        monkeypatch.setattr(collector, "ROUNDS_BEFORE_COMPILING", calls)
        monkeypatch.setattr(function, "CALLS_BEFORE_A_SHORTCUT", calls)
        monkeypatch.setattr(executor, "COPIES_BEFORE_COMPILING", calls)

    after(2)
    return after


def walk(continuous=False, masked=False):
    """A noisy walk that terminates, or is truncated, at varied times. It counts its steps."""

    def seen(state):
        info = {"action_mask": torch.stack([state[:, 0] > -9, state[:, 0] > 0], 1)}
        return state, state, *([info] if masked else [])

    def reset(n):
        return seen(torch.randn(n, 3) * torch.tensor([0.3, 0.3, 0]))

    def step(state, action):
        push = 0.05 * action.view(-1, 1) + 0.2 * torch.randn(len(state), 2)
        state, obs, *info = seen(state + torch.cat([push, torch.ones_like(push[:, :1])], 1))
        info = {"cost": (state[:, 0] > 0).float(), **(info[0] if masked else {})}
        return state, obs, 0.1 * state[:, 0].cos(), state[:, 1].abs() > 1, info

    actions = spaces.Box(-3, 5, (1,)) if continuous else spaces.Discrete(2)
    return TensorEnv(reset, step, spaces.Box(-np.inf, np.inf, (3,)), actions, 13)


def outcome(result):
    return stored_arrays(result.checkpoint_path), metric_lines(result.run_dir)


class Noisier(DQNLearner):
    def outputs(self, obs, noise, memory):
        return super().outputs(obs + 0.01 * torch.randn_like(obs), noise, memory)


TRAVEL = {"limits": {"cost": 3, "action_travel": 2}, "max_action_change": 3}
CASES = {algo: (algo, {}, {}) for algo in ALGORITHMS if algo not in ("iql", "td3_bc")} | {
    "schedules": ("dqn", {"lr_schedule": "linear", "epsilon_schedule": "exponential"}, {}),
    "holds": ("dqn", {"history": 2, "action_repeat": 2, "noise_repeat": 3}, {"num_envs": 1}),
    "recurrent": ("dqn", {"recurrent": "gru", "sequence_length": 3, "burn_in": 1}, {}),
    "held noise": ("sac", {"noise_repeat": 3}, {}),
    "masks": ("dqn", {}, {"env": lambda: walk(masked=True)}),
    "limits": ("td3", {"noise_repeat": 3, "normalize_obs": True}, TRAVEL),
    "user's": ("noisier", {"lr_schedule": "linear", "gradient_steps": 2}, {}),
    "torch": ("dqn", {}, {"backend": "torch"}),
    "gymnasium": ("dqn", {}, {"env": Drift}),
    "one environment": ("dqn", {}, {"env": Drift, "num_envs": 1}),
    "one with info": ("td3", {}, {"env": lambda: Costly(MIXED), "num_envs": 1} | TRAVEL),
    "images": ("dqn", {}, {"env": lambda: Sampler(spaces.Box(0, 255, (6, 6, 2), "uint8"))}),
    "vector": ("dqn", {}, {"env": lambda: gym.make_vec("CartPole-v1", 3)}),
}


@pytest.mark.filterwarnings("ignore:A discounted return", "ignore:It is not known whether")
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_loop_is_pythons_bit_for_bit_and_resumes(name, small, compiling, monkeypatch):
    register_algorithm(AlgorithmSpec("noisier", DQNSettings, Noisier))
    algo, keys, fields = CASES[name]
    defaults = {"env": lambda: walk(is_continuous(algo)), "num_envs": 3, "eval_interval": 0}
    fields, loops, original = defaults | fields, [], collector.compiled_with_test
    monkeypatch.setattr(collector, "compiled_with_test", lambda x: loops.append(x) or original(x))
    stopped = small(algo, keys, **fields).learn(callbacks=At(40))  # in the middle of a round
    result = rl_training.load(stopped.run_dir, env=fields["env"]).learn()
    assert len(loops) == 2  # so nothing that they read once has changed
    compiling(_NEVER)
    assert outcome(result) == outcome(small(algo, keys, **fields).learn())
    assert len(loops) == 2


def test_so_it_is_through_autos_warm_up(compiling):
    keys = {"hidden_sizes": [8], "batch_size": 8, "learning_starts": 1000}
    fields = {"env": lambda: walk(True), "num_envs": 3, "eval_interval": 0, "algo_kwargs": keys}
    result = rl_training.Auto(**fields).learn(1100)
    compiling(_NEVER)
    assert outcome(result) == outcome(rl_training.Auto(**fields).learn(1100))


class Ends(Callback):
    def __init__(self):
        self.seen = []

    def on_episode_end(self, model, metrics):
        self.seen.append(metrics)


def test_replay_and_callbacks_get_each_step_of_each_copy(small, compiling):
    keys, ends = {"n_step": 1, "buffer_capacity": 400, "train_frequency": 999}, Ends()
    model = small("dqn", keys, env=walk, num_envs=3, eval_interval=0, info_keys={"cost": "sum"})
    model.learn(300, callbacks=ends)
    rows = {name: x.reshape(100, 3, -1) for name, x in stored(model.agent).items()}
    obs, following, terminated = rows["obs"], rows["next_obs"], rows["dones"][..., 0] > 0
    assert (terminated == (np.abs(following[..., 1]) > 1)).all()
    assert (following[..., 2] == obs[..., 2] + 1).all()
    ended = terminated | (following[..., 2] == 13)
    assert terminated.any()
    assert (ended & ~terminated).any()
    assert (obs[1:][~ended[:-1]] == following[:-1][~ended[:-1]]).all()
    assert (obs[1:][ended[:-1]][:, 2] == 0).all()
    assert len(np.unique((following - obs - 0.05 * rows["actions"])[..., 0])) > 295
    for (time, row), end in zip(np.argwhere(ended), ends.seen, strict=True):
        steps = slice(time + 1 - int(following[time, row, 2]), time + 1), row
        assert (end["total_steps"], end["env_index"]) == (3 * time + row + 1, row)
        assert end["episode_length"] == following[time, row, 2]
        assert end["episode_return"] == pytest.approx(rows["rewards"][steps].sum())
        assert end["episode_cost"] == (following[steps][:, 0] > 0).sum()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch may draw with MKL")
@pytest.mark.parametrize(
    ("algo", "keys"),
    [("dqn", {"noise_repeat": 3}), ("rainbow", {}), ("sac", {"noise_repeat": 3}), ("td3", {})],
)
def test_no_python_runs_between_two_lines(small, compiling, algo, keys):
    env_id = "Tensor/Pendulum-v1" if is_continuous(algo) else "Tensor/CartPole-v1"
    fields = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 9}, "log_interval": 300}
    model, seen = small(algo, keys | {"normalize_reward": False}, eval_interval=0, **fields), []

    def note(frame, event, argument):
        if event == "call" and frame.f_back.f_code.co_name == "collect":
            seen.append(frame.f_code.co_name)

    try:  # the checks against torch come at calls 16, 128 and 1,024, and a review at step 512
        model.learn(900, callbacks=At(600, lambda _: sys.setprofile(note)))
    finally:
        sys.setprofile(None)
    assert seen == ["total_steps", "_choose"]


def queue():
    def step(state, action):
        return (state := torch.poisson(state)), state, state[:, 0], action < 0

    return TensorEnv(lambda n: (torch.ones(n, 1),) * 2, step, spaces.Box(0, 99), spaces.Discrete(2))


class EachStep(Callback):
    def on_step(self, model, metrics):
        pass


@pytest.mark.parametrize(
    ("fields", "callbacks", "message"),
    [
        ({}, None, "compiled, with the environment."),
        ({}, EachStep(), "Python, because a callback has on_step."),
        ({"backend": "torch"}, None, "because the backend is torch."),
        (
            {"wrappers": [{"ClipReward": {"max_reward": 1}}]},
            None,
            "because it has the wrapper ClipReward.",
        ),
        ({"env": queue}, None, "its step prints, or has an operation that only torch can run."),
        ({"env": Drift}, None, "runs in Python, because it is not a TensorEnv."),
    ],
)
def test_a_run_says_which_loop_it_uses(small, caplog, fields, callbacks, message):
    with caplog.at_level(logging.INFO, "rl_training"):
        small(**{"env": walk, "eval_interval": 0} | fields).learn(3, callbacks=callbacks)
    (line,) = (line for line in caplog.messages if line.startswith("Loop: "))
    assert line.endswith(message)


def test_another_thread_gets_its_turn_and_its_signal_ends_the_loop(small, compiling):
    fields = {"env": walk, "eval_interval": 0, "log_interval": 0, "total_timesteps": _NEVER}
    model = small(**fields)

    def interrupt():
        while model.total_steps < 300:
            threading.Event().wait(0.005)
        model.predict(np.zeros(3))
        signal.raise_signal(signal.SIGINT)

    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn()
    thread.join()
    folder = model._run.state.location.folder.path
    assert rl_training.load(folder).total_steps == model.total_steps >= 300


def test_a_request_to_stop_does_not_wait_for_all_updates_of_a_long_round(small, compiling):
    class Stopping(DQNLearner):
        def end_episode(self, total_reward):
            model.stop()

    register_algorithm(AlgorithmSpec("stopping", DQNSettings, Stopping))
    fields = {"num_envs": 500, "eval_interval": 0, "log_interval": 0, "backend": "torch"}
    model = small(
        "stopping", env_id="Tensor/CartPole-v1", env_kwargs={"max_episode_steps": 1}, **fields
    )
    model.learn(500)
    assert model.total_steps == 32


class Hanging(Drift):
    def step(self, action):
        while self.all_steps == 50:
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (lambda: Drift(fault="raise", fault_at=51), TrainingError, r"51.*burned out \(.*tasks.py"),
        (lambda: Drift(fault="nan_obs", fault_at=51), TrainingError, "51.*step gave bad data"),
        (Hanging, KeyboardInterrupt, None),
    ],
)
def test_a_fault_in_the_compiled_loop_loses_no_step(small, compiling, env, error, message):
    model = small(env=env, eval_interval=0)
    with pytest.raises(error, match=message):
        model.learn()
    result = rl_training.load(model.save("stopped"), env=Drift).learn()
    assert model.total_steps == 50
    assert outcome(result)[0] == outcome(small(env=Drift, eval_interval=0).learn())[0]


def test_an_environment_may_replace_the_networks_under_the_loop(small, compiling):
    class Meddling(Drift):
        def step(self, action):
            if self.all_steps == 50:
                model.agent.reset_nets_and_opts()
            return super().step(action)

    (model := small(env=Meddling, eval_interval=0)).learn()
    assert model.agent.updates == 35


@pytest.mark.parametrize(("first", "then"), [(walk, Drift), (Drift, walk)])
def test_a_run_goes_on_in_the_other_kind_of_environment(small, first, then):
    stopped = small(env=first, eval_interval=0, backend="torch").learn(5)
    with pytest.warns(TrainingWarning, match="could not be replayed"):
        assert rl_training.load(stopped.run_dir, env=then).learn(10).metrics["total_steps"] == 10
