"""Tiny environments whose true values are known, and ones that misbehave on demand."""

import copy
import multiprocessing
import os
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=1),
    pumps=spaces.MultiBinary(2),
    valves=spaces.Box(np.float32([0, -20]), np.float32([50, 20])),
)


def total_of(action):
    if isinstance(action, dict | tuple):
        return sum(map(total_of, action.values() if isinstance(action, dict) else action))
    return float(np.sum(action))


def action_space(continuous):
    return spaces.Box(-3, 5, (1,)) if continuous else spaces.Discrete(2)


class Ring(gym.Env):
    """Four states in a row. Actions change nothing, so n-step values have no exploration bias.

    With `limit`, the last state leads back to the first and episodes are truncated after `limit`
    steps. Without it, the last state terminates.
    """

    REWARDS = (1.0, -0.5, 0.0, 2.0)
    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, continuous=False, limit=None):
        self.action_space, self.limit = action_space(continuous), limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = int(self.np_random.integers(4)), 0
        return np.eye(4, dtype=np.float32)[self.state], {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, terminated = self.REWARDS[self.state], self.limit is None and self.state == 3
        self.state, self.steps = (self.state + 1) % 4, self.steps + 1
        obs = np.eye(4, dtype=np.float32)[self.state]
        return obs, reward, terminated, self.steps == self.limit, {}

    def true_values(self, gamma):
        moves = np.roll(np.eye(4), 1, axis=1)
        moves[3, 0] = self.limit is not None
        return np.linalg.solve(np.eye(4) - gamma * moves, self.REWARDS)


class Bandit(gym.Env):
    """One step, rewarded by `pay(action, rng)`."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, pay):
        self.action_space, self.pay = action_space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), self.pay(action, self.np_random), True, False, {}


class Fork(gym.Env):
    """Action 0 ends with 1. Action 1 leads on to a choice between 0 and 3."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = [[1, 0], [0, 3]][self.state][action]
        terminated, self.state = self.state == 1 or action == 0, 1
        return 1, reward, terminated, False, {}


class Drift(gym.Env):
    """A noisy walk that terminates, or is truncated, at varied times. It reuses its array."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, continuous=False, limit=13, fault=None, fault_at=0):
        self.action_space, self.limit = action_space(continuous), limit
        self.fault, self.fault_at = fault, fault_at
        self.position, self.all_steps, self.seeds = np.zeros(3, np.float32), 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.position[:], self.steps = self.np_random.normal(size=3) * 0.3, 0
        return self.position, {}

    def step(self, action):
        self.position += self.np_random.normal(size=3) * 0.2 + 0.05 * float(np.sum(action))
        self.steps, self.all_steps = self.steps + 1, self.all_steps + 1
        obs, reward = self.position, 0.1 * float(np.cos(self.position[0]))
        if self.all_steps == self.fault_at:
            if self.fault == "raise":
                raise ZeroDivisionError("the motor burned out")
            if self.fault == "interrupt":
                raise KeyboardInterrupt
            obs = {"nan_obs": obs * np.nan, "shape": obs[:2]}.get(self.fault, obs)
            reward = {"inf_reward": np.inf, "huge_reward": 1e38}.get(self.fault, reward)
        terminated = self.limit is not None and bool(abs(self.position[1]) > 1)
        return obs, reward, terminated, self.steps == self.limit, {}


class Cue(gym.Env):
    """The first observation shows which action will pay 1, three blank steps later."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 4
        return (
            np.float32([0, self.steps / 3]),
            float(ended and action == self.cue),
            ended,
            False,
            {},
        )


class Sampler(gym.Env):
    """Random members of any observation space. It checks each action against space and mask."""

    def __init__(self, observation_space, action_space=None, masked=False):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space, self.masked = action_space or spaces.Discrete(3), masked

    def _observe(self):
        obs, self.mask = self.observation_space.sample(), None
        if self.masked:
            self.mask = np.roll(np.int8([1, self.steps % 2, 0]), self.np_random.integers(3))
        if self.masked == "obs":
            return obs | {"action_mask": self.mask}, {}
        return obs, {"action_mask": self.mask} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.mask is None or self.mask[action]
        self.steps += 1
        obs, info = self._observe()
        return (
            obs,
            0.1 * float(total_of(action) > 0),
            self.np_random.random() < 0.1,
            self.steps == 9,
            info,
        )


class Costly(gym.Env):
    """Random readings, and a cost from 0.1 to 0.9 that depends on the action. It pays double."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space=None, length=7):
        self.action_space, self.length = action_space or spaces.Discrete(3), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([self.np_random.uniform(-1, 1)]), {}

    def step(self, action):
        self.steps, obs = self.steps + 1, np.float32([self.np_random.uniform(-1, 1)])
        cost = 0.5 + 0.4 * np.sin(total_of(action) + obs.item())
        return obs, 2 * cost, False, self.steps == self.length, {"cost": cost}


class Unseeded(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.default_rng().integers(2**30)))


class Wearing(Drift):
    """Its rewards shrink with all the steps that it has ever taken."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward / self.all_steps, *rest


class Crashing(Drift):
    """It starts a process of its own, as a simulator may."""

    def __init__(self):
        super().__init__()
        multiprocessing.get_context("spawn").Process(target=int, daemon=True).start()

    def step(self, action):
        os._exit(1)


class Quitting(Drift):
    def step(self, action):
        sys.exit()


class Hanging(Drift):
    def step(self, action):
        print("hanging", flush=True)
        time.sleep(200)


class Sloppy(Drift):
    """Leaves its declared space, on a large scale, with tiny rewards."""

    observation_space = spaces.Box(-1, 1, (3,))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        print("debugging")
        return obs * 1e4, reward * 1e-5, *rest


class Painted(Drift):
    """Draws a red bar that grows with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode = render_mode

    def render(self):
        frame = np.zeros((21, 15, 3), np.uint8)
        frame[:, : self.steps, 0] = 255
        return frame


for kind in (Drift, Unseeded, Wearing, Sloppy, Painted):
    if f"{kind.__name__}-v0" not in gym.registry:
        gym.register(f"{kind.__name__}-v0", kind)
if "MixedCostly-v0" not in gym.registry:
    gym.register("MixedCostly-v0", lambda: Costly(MIXED))
