"""What is said of an environment that fails."""

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from rl_training.errors import ConfigError, InputError, TrainingError
from tests.envs.test_vector import several
from tests.tasks import Drift, Quitting


class Unmade(Drift):
    def __init__(self):
        raise AssertionError


@pytest.mark.parametrize("env", [Quitting, several(Quitting)])
def test_an_exit_in_step_is_an_error(small, env):
    with pytest.raises(TrainingError, match=r"step 1: .*sys.exit\(\) \(.*tasks.py, line"):
        small(env=env).learn()


def test_one_that_cannot_be_made_has_its_file_and_line(small, monkeypatch):
    monkeypatch.setitem(gym.registry, "Unmade-v0", EnvSpec("Unmade-v0", Unmade))
    line = Unmade.__init__.__code__.co_firstlineno + 1
    with pytest.raises(ConfigError, match=rf"AssertionError \(.*test_messages.py, line {line}\)"):
        small(env_id="Unmade-v0")


def test_the_advice_for_a_single_simulator_is_what_is_left_to_do(small):
    env = Drift()
    with pytest.raises(InputError, match=r"or use eval_interval=0\.$"):
        small(env=lambda: env).learn()
    model = small(env=lambda: env, eval_interval=0)
    model.learn(5)
    with pytest.raises(InputError, match=r"or call model.close\(\)"):
        model.evaluate()
    model.close()
    assert model.evaluate()["eval_episodes"] == 2
