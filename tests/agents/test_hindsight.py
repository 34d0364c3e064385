import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import DQN, DQNAgent
from rl_training.errors import CallOrderError, ConfigError, InputError
from tests.helpers import is_continuous, stored, stored_arrays


class Bits(gym.Env):
    """Flip one bit at a time until all match the goal. Each other step pays -1."""

    def __init__(self, bits=4, continuous=False):
        part = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=part, desired_goal=part)
        self.action_space = spaces.Box(0, 0.999, (1,)) if continuous else spaces.Discrete(bits)
        self.bits, self.continuous = bits, continuous

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)

    def _observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.state[int(action[0] * self.bits) if self.continuous else action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return (
            self._observe(),
            reward,
            not reward,
            self.steps == self.bits,
            {"is_success": not reward},
        )


class Line:
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 99, (1,)), desired_goal=spaces.Box(0, 99, (1,))
    )

    def compute_reward(self, achieved, desired, info):
        return 10.0 * (achieved.item() == desired.item())  # one pair at a time


class EndingLine(Line):
    def compute_terminated(self, achieved, desired, info):
        return achieved.item() == desired.item()


def relabelled(env, goal, terminated):
    """From a walk over 0, 1, 2, 3 whose steps cost 1: (from, goal, reward, to, done, discount)."""
    keys = {"hindsight": True, "hindsight_goals": 40, "n_step": 2, "gamma": 0.5}
    agent = DQNAgent(env.observation_space, 2, seed=0, **keys)
    agent.use_goals_of(env)
    places, goals, last = np.arange(4.0)[:, None], np.full((3, 1), goal), np.arange(3) == 2
    obs, following = ({"achieved_goal": x, "desired_goal": goals} for x in (places[:3], places[1:]))
    rewards = 10 * (places[1:, 0] == goal) - 1
    agent.add_transitions(obs, [0] * 3, rewards, following, last & terminated, last)
    rows = {name: column[3:] for name, column in stored(agent).items()}
    assert (rows["obs"][:, 1] == rows["next_obs"][:, 1]).all()
    columns = (
        *rows["obs"].T,
        rows["rewards"],
        rows["next_obs"][:, 0],
        rows["dones"],
        rows["discounts"],
    )
    return set(zip(*(column.tolist() for column in columns), strict=True))


ENDING = {(0, 1, 9, 1, 1, 0.5), (0, 2, 3.5, 2, 1, 0.25), (0, 3, -1.5, 2, 0, 0.25)}
ENDING |= {(1, 2, 9, 2, 1, 0.5), (1, 3, 3.5, 3, 1, 0.25), (2, 3, 9, 3, 1, 0.5)}


def going_on(done):
    early = {(0, 1, 8.5, 2, 0, 0.25), (0, 2, 3.5, 2, 0, 0.25), (0, 3, -1.5, 2, 0, 0.25)}
    return early | {(1, 2, 8.5, 3, done, 0.25), (1, 3, 3.5, 3, done, 0.25), (2, 3, 9, 3, done, 0.5)}


@pytest.mark.parametrize(
    ("env", "goal", "terminated", "expected"),
    [
        (EndingLine(), 50, False, ENDING),
        (Line(), 3, True, ENDING),
        (Line(), 50, False, going_on(0)),
        (Line(), 50, True, going_on(1)),
    ],
    ids=["said to end at goals", "seen to end at goals", "time limit", "crash"],
)
def test_windows_keep_one_goal_and_end_where_it_would(env, goal, terminated, expected):
    assert relabelled(env, goal, terminated) == expected


def test_it_solves_a_task_that_plain_replay_does_not():
    def success(hindsight):
        keys = {"hindsight": hindsight, "hidden_sizes": [128], "gamma": 0.9, "learning_rate": 3e-3}
        keys |= {"exploration_steps": 2_000, "epsilon_end": 0.2, "target_update_interval": 100}
        model = DQN(env=lambda: Bits(12), eval_interval=0, algo_kwargs=keys)
        model.learn(12_000)
        return model.evaluate(num_episodes=50)["eval_success_rate"]

    assert success(True) > 0.9
    assert success(False) < 0.3


@pytest.mark.parametrize("algo", ["c51", "sac"])
def test_it_resumes_bit_for_bit(small, algo):
    def env():
        return Bits(4, is_continuous(algo))

    keys = {"hindsight": True, "prioritized": True, "normalize_obs": True, "normalize_reward": True}
    whole, parted = (small(algo, keys, env=env, num_envs=3) for _ in "ab")
    parted.learn(40)
    result = rl_training.load(parted.save("file"), env=env).learn(120)
    assert stored_arrays(result.checkpoint_path) == stored_arrays(whole.learn().checkpoint_path)


def test_what_it_lacks_is_named(small):
    with pytest.raises(ConfigError, match="achieved_goal"):
        small("dqn", {"hindsight": True})
    with pytest.raises(ConfigError, match="compute_reward"):
        small("dqn", {"hindsight": True}, env=type("Mute", (Bits,), {"compute_reward": None}))
    agent = DQNAgent(Bits().observation_space, 4, hindsight=True)
    with pytest.raises(CallOrderError, match="use_goals_of"):
        agent.start(Bits().reset()[0])
    with pytest.raises(InputError, match="done=True"):
        agent.end(0)
