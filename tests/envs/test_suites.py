import sys

import gymnasium
import pytest

import rl_training
from rl_training.envs.suites import register_suite_of
from rl_training.errors import ConfigError
from tests.helpers import parameters

TASK = "dm_control/cartpole-swingup-v0"


@pytest.fixture
def dm_control(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")


def test_a_deepmind_control_run_resumes_bit_for_bit(dm_control):
    model = rl_training.ManagedAlgorithm(
        algo="td3",
        env_id=TASK,
        env_kwargs={"max_episode_steps": 20},
        algo_kwargs={"hidden_sizes": [8], "learning_starts": 20, "batch_size": 8},
        backend="torch",
        total_timesteps=50,
        eval_episodes=1,
    )
    model.learn(30)
    model.save("halfway")
    resumed = rl_training.load("halfway")
    model.learn()
    resumed.learn()
    assert parameters(resumed) == parameters(model)


def test_the_benchmarks_decisions_last_two_steps(dm_control):
    paired = gymnasium.make("benchmarks.control_suite:walker-run-v0")
    plain, action = gymnasium.make("dm_control/walker-run-v0"), paired.action_space.high
    paired.reset(seed=0)
    plain.reset(seed=0)
    assert paired.step(action)[1] == plain.step(action)[1] + plain.step(action)[1] > 0


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        (TASK, "shimmy.dm_control_compatibility", "dm-control"),
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
        ("ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_suite_names_its_extra(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"\[{extra}\]"):
        register_suite_of(name)
