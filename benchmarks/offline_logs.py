"""Small logs whose right answers are known, and logs of controllers, for offline_evidence.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from examples.water_heater import PI, POWER

Array = np.ndarray
Columns = dict[str, Array]
Rule = Callable[[Array, np.random.Generator], Any]  # from observations


class Choice(NamedTuple):
    """Observations are uniform in [-1, 1], and no action changes what follows."""

    logged: Rule
    pay: Callable[[Array, Array], Array]  # of observations and actions
    right: Callable[[Array, Array], Array]  # whether each action is the one to take
    rows: int = 5_000
    features: int = 1
    noise: float = 0.0  # of the rewards
    length: int = 100  # of an episode. With 1, each step terminates

    def columns(self, rng: np.random.Generator) -> Columns:
        obs = rng.uniform(-1, 1, (self.rows + 1, self.features)).astype(np.float32)
        actions = self.logged(obs[:-1], rng)
        rewards = self.pay(obs[:-1], actions) + rng.normal(0, self.noise, self.rows)
        ends = np.arange(1, self.rows + 1) % self.length == 0
        flags = {"terminated": ends & (self.length == 1), "truncated": ends & (self.length > 1)}
        return {
            "obs": obs[:-1],
            "actions": actions,
            "rewards": rewards,
            "next_obs": obs[1:],
        } | flags

    def score(self, model: Any) -> float:
        """The percentage of fresh states that get the right action."""
        obs = np.random.default_rng(10_000).uniform(-1, 1, (500, self.features))
        return 100 * self.right(obs, np.ravel(model.predict(obs))).mean()


class Control(NamedTuple):
    """An environment, and a controller that is made anew for each episode."""

    make: Callable[[], gymnasium.Env]
    controller: Callable[[], Rule]
    rows: int = 10_000
    unit: float = 1.0  # of scores

    def columns(self, rng: np.random.Generator) -> Columns:
        env, rows = self.make(), []
        while len(rows) < self.rows:
            obs, act, ended = env.reset(seed=int(rng.integers(10_000)))[0], self.controller(), False
            while not ended:
                next_obs, reward, terminated, truncated, _ = env.step(action := act(obs, rng))
                rows.append((obs, action, reward, next_obs, terminated, truncated))
                obs, ended = next_obs, terminated or truncated
        names = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))

    def score(self, model: Any) -> float:
        return model.evaluate(num_episodes=20, seed=10_000)["eval_return_mean"] / self.unit


def _shares(*shares: float) -> Rule:
    return lambda obs, rng: rng.choice(len(shares), len(obs), p=shares)


def _pays(*pays: float) -> Callable[[Array, Array], Array]:
    return lambda obs, actions: np.array(pays)[actions]


def _always(best: float, within: float = 0.0) -> Callable[[Array, Array], Array]:
    return lambda obs, actions: abs(actions - best) <= within


def _valve(*shares: float, at: tuple[float, ...] = (-0.4, 0.6), spread: float = 0.05) -> Rule:
    return lambda obs, rng: np.float32(rng.normal(rng.choice(at, len(obs), p=shares), spread))


def _doubled(obs: Array, actions: Array) -> Array:
    return np.where(abs(actions - 0.6) < 0.2, 1.0, 0.5)


def _side(obs: Array) -> Array:
    return obs[:, 0] > 0


def _stripe(obs: Array) -> Array:
    return ((obs[:, 0] + 1) * 4).astype(int) % 3


class Investment(gymnasium.Env):
    """A positive first action costs 1, and pays 3 at the end. Others change nothing."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))

    def __init__(self, continuous: bool) -> None:
        spaces = gymnasium.spaces
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._step, self._invested = 0, False
        return self._observe(), {}

    def step(self, action: Any) -> tuple:
        now = self._step == 0 and np.ravel(action)[0] > 0.4
        self._step, self._invested = self._step + 1, self._invested or now
        last = self._step == 12
        return self._observe(), 3.0 * (last and self._invested) - now, last, False, {}

    def _observe(self) -> Array:
        return np.float32([self._step / 12, self._invested, self.np_random.uniform(-1, 1)])


def _balancing(gains: list[float], random: float = 0.0) -> Callable[[], Rule]:
    return lambda: (
        lambda obs, rng: int(rng.integers(2) if rng.random() < random else obs @ gains > 0)
    )


def _swinging(noise: float) -> Callable[[], Rule]:
    def act(obs: Array, rng: np.random.Generator) -> Array:
        cos, sin, speed = obs
        energy = speed**2 / 30 + cos - 1  # 0 at rest upright
        torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else -5 * energy * speed
        return np.float32([np.clip(np.clip(torque, -2, 2) + rng.normal(0, noise), -2, 2)])

    return lambda: act


def _heating(noise: float) -> Callable[[], Rule]:
    def controller() -> Rule:
        pi = PI()
        return lambda obs, rng: np.float32(np.clip(pi(obs) + rng.normal(0, noise, 1), 0, POWER))

    return controller


def _stepped(task: Control, levels: int, random: float = 0.0) -> Control:
    """The same with evenly spaced actions, a `random` share of them drawn at random."""
    box = task.make().action_space
    values, space = np.linspace(box.low, box.high, levels), gymnasium.spaces.Discrete(levels)

    def controller() -> Rule:
        act = task.controller()
        return lambda obs, rng: int(
            rng.integers(levels) if rng.random() < random else abs(values - act(obs, rng)).argmin()
        )

    wrap = gymnasium.wrappers.TransformAction
    return task._replace(
        make=lambda: wrap(task.make(), values.__getitem__, space), controller=controller
    )


def _made(env_id: str) -> Callable[[], gymnasium.Env]:
    return lambda: gymnasium.make(env_id)


_CARTPOLE, _GOOD, _POOR = _made("CartPole-v1"), [0.1, 0.5, 10, 2], [0, 0, 0.1, 1]
_PENDULUM = Control(_made("Pendulum-v1"), _swinging(0))
_HEATER = Control(_made("WaterHeater-v0"), _heating(0), 20_000, 1e6)
_FIFTH = Choice(_shares(0.8, 0.2), _pays(0.5, 1), _always(1))
_VALVE = Choice(_valve(0.8, 0.2), _doubled, _always(0.6, 0.2))

DISCRETE: dict[str, Choice | Control] = {
    "fifth": _FIFTH,
    "twentieth": _FIFTH._replace(logged=_shares(0.95, 0.05), rows=20_000),
    "hundredth": _FIFTH._replace(logged=_shares(0.99, 0.01), rows=100_000, features=3),
    "several": Choice(
        _shares(0.7, 0.15, 0.1, 0.05), _pays(1e-4, 0, 2e-4, 3e-4), _always(3), 20_000
    ),
    "by state": Choice(
        _shares(0.85, 0.15),
        lambda obs, actions: -2e5 + 1e5 * actions * np.where(_side(obs), 1, -1),
        lambda obs, actions: actions == _side(obs),
        features=4,
    ),
    "noisy": _FIFTH._replace(noise=0.5, features=2),
    "one step": _FIFTH._replace(features=8, length=1),
    "late": Control(lambda: Investment(False), lambda: lambda obs, rng: int(rng.random() < 0.2)),
    "one side": Choice(
        lambda obs, rng: ((obs[:, 0] < -0.2) & (rng.random(len(obs)) < 0.3)).astype(int),
        _pays(0.5, 1),
        lambda obs, actions: actions == (obs[:, 0] < -0.2),
        features=2,
    ),
    "hardly": Choice(_shares(0.998, 0.002), _pays(-1, -1.1), _always(0), noise=1, features=2),
    "stripes": Choice(
        lambda obs, rng: _stripe(obs),
        lambda obs, actions: obs[:, 1] - actions,
        lambda obs, actions: actions == _stripe(obs),
        features=2,
    ),
    "cartpole expert": Control(_CARTPOLE, _balancing(_GOOD), 5_000),
    "cartpole noisy": Control(_CARTPOLE, _balancing(_GOOD, 0.2)),
    "cartpole poor": Control(_CARTPOLE, _balancing(_POOR)),
    "cartpole random": Control(_CARTPOLE, _balancing(_GOOD, 1)),
    "pendulum 5": _stepped(_PENDULUM, 5),
    "pendulum 5 noisy": _stepped(_PENDULUM, 5, 0.2),
    "heater 4": _stepped(_HEATER, 4),
    "heater 4 noisy": _stepped(_HEATER, 4, 0.2),
}
CONTINUOUS: dict[str, Choice | Control] = {
    "valve": _VALVE,
    "valve twentieth": _VALVE._replace(logged=_valve(0.95, 0.05), rows=20_000),
    "valve by state": Choice(
        _valve(0.8, 0.2),
        lambda obs, actions: -2e5 + 1e5 * (actions > 0.1) * np.where(_side(obs), 1, -1),
        lambda obs, actions: abs(actions - np.where(_side(obs), 0.6, -0.4)) < 0.2,
        features=4,
    ),
    "valve noisy": _VALVE._replace(noise=0.5, features=2),
    "valve one step": _VALVE._replace(features=8, length=1),
    "valve valley": Choice(
        _valve(0.7, 0.15, 0.15, at=(-0.4, 0.1, 0.6)),
        lambda obs, actions: 1e-3 * _doubled(obs, actions) * (abs(actions - 0.1) > 0.25),
        _always(0.6, 0.2),
    ),
    "valve late": Control(
        lambda: Investment(True), lambda: lambda obs, rng: _valve(0.8, 0.2)(obs[None], rng)
    ),
    "valve one side": Choice(
        lambda obs, rng: np.where(
            obs[:, 0] < -0.2, *(_valve(p, 1 - p)(obs, rng) for p in (0.7, 1))
        ),
        _doubled,
        lambda obs, actions: abs(actions - np.where(obs[:, 0] < -0.2, 0.6, -0.4)) < 0.2,
        features=2,
    ),
    "valve hardly": Choice(
        _valve(0.998, 0.002), lambda obs, a: -1 - a / 10, _always(-0.4, 0.2), noise=1, features=2
    ),
    "pendulum": _PENDULUM,
    "pendulum noisy": _PENDULUM._replace(controller=_swinging(1)),
    "heater": _HEATER,
    "heater noisy": _HEATER._replace(controller=_heating(6_000)),
}
