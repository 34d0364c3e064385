"""Plants with limits and mixed actions, and how `auto` does beside a classical controller on each.

    python -m benchmarks.plants.service
    python -m benchmarks.plants.service Switches --seeds 0 --steps 20000

The best checkpoint and the controller are scored on the same fresh episodes.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

import rl_training
from benchmarks.plants.controllers import PI, SCORING_SEEDS, tuned
from benchmarks.plants.models import NoisyLevel


class Stepped(gymnasium.Env):
    steps: ClassVar[int] = 200

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time = 0
        return np.float32(self.begin(self.np_random)), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time += 1
        obs, reward, info = self.advance(action, self.np_random)
        return np.float32(obs), float(reward), False, self.time == self.steps, info

    def begin(self, rng: np.random.Generator) -> Any:
        raise NotImplementedError

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[Any, float, dict]:
        raise NotImplementedError


class Reactor(Stepped):
    """It yields more when hot, and heats itself, but must stay under 350 K. Steps take 10 s.

    The action heats its jacket, in W. The feed's strength wanders, and no sensor sees it.
    """

    metadata: ClassVar = {"observation_names": ["reactor", "jacket"], "action_names": ["heating"]}
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 8e3, (1,))
    bounds: ClassVar = [(-2, 1), (0, 3), (340, 350), (0, 1)]
    over_price = 0.0  # for tuning the controller

    def begin(self, rng: np.random.Generator) -> Any:
        self.reactor, self.feed = rng.uniform(325, 340), rng.uniform(0.8, 1.2)
        self.jacket = self.reactor - 8
        return self.reactor, self.jacket

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[Any, float, dict]:
        self.feed += 0.02 * (1 - self.feed) + 0.02 * rng.uniform(-1.7, 1.7)
        product = 3 * self.feed * math.exp((min(self.reactor, 380) - 350) / 30)  # kg
        self.reactor += (self.jacket - self.reactor) / 12 + 0.35 * product
        self.jacket += (300 + 60 * action[0] / 8e3 - self.jacket) / 4
        over = float(self.reactor > 350)
        return (self.reactor, self.jacket), product - self.over_price * over, {"too_hot": over}


class Setpoint:
    """A PI controller that holds the first reading at a fixed value."""

    def __init__(self, parameters: np.ndarray) -> None:
        gain, integral_time = 10 ** parameters[:2]
        self._pi, self._setpoint = PI(8e3, gain, integral_time, 1, parameters[3]), parameters[2]

    def reset(self) -> None:
        self._pi.reset()

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        return self._pi(np.array([obs[0], self._setpoint]))


def level() -> NoisyLevel:
    """The noisy level, with no price on its valve's travel."""
    (plant := NoisyLevel()).travel_price = 0.0
    return plant


class Switches(Stepped):
    """Rooms in a row, each with an on-off heater. A cost is in K, and peak power has a price."""

    def __init__(self, rooms: int = 12) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (rooms + 1,))
        self.action_space = spaces.MultiBinary(rooms)
        self.powers = np.random.default_rng(0).uniform(1.2, 2.0, rooms)  # K in a step

    def begin(self, rng: np.random.Generator) -> Any:
        self.rooms, self.outside = rng.uniform(290, 297, len(self.powers)), rng.uniform(273, 285)
        return [*self.rooms, self.outside]

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[Any, float, dict]:
        rooms = np.pad(self.rooms, 1, "edge")
        self.rooms += 0.05 * np.diff(rooms, 2) + 0.05 * (self.outside - self.rooms)
        self.rooms += self.powers * action + 0.1 * rng.normal(size=len(action))
        cost = np.abs(self.rooms - 294).mean() + np.mean(action) ** 2
        return [*self.rooms, self.outside], -cost, {}


class Thermostats(NamedTuple):
    below: np.ndarray

    def reset(self) -> None:
        """It has no state."""

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        return (obs[:-1] < self.below[0]).astype(np.int8)


class SwitchAndValve(Stepped):
    """An on-off pump fills a tank, and a valve draws a flow from it that must meet a demand."""

    metadata: ClassVar = {"observation_names": ["level", "demand", "pumping"]}
    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Dict(pump=spaces.Discrete(2), valve=spaces.Box(0, 100, (1,)))  # in %

    def begin(self, rng: np.random.Generator) -> Any:
        self.level, self.demand, self.on = rng.uniform(1, 3), rng.uniform(2, 8), 0  # m, l/s
        return self.level, self.demand, self.on

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[Any, float, dict]:
        flow = 0.07 * action["valve"][0] * math.sqrt(self.level)
        started, self.on = action["pump"] > self.on, int(action["pump"])
        self.level = min(max(self.level + (12 * self.on - flow) / 60, 0.0), 4.0)
        cost = abs(flow - self.demand) + 0.3 * self.on * (1 + self.level) + 2 * started
        if rng.random() < 0.03:
            self.demand = rng.uniform(2, 8)
        return (self.level, self.demand, self.on), -cost, {}


class LevelSwitch(NamedTuple):
    """The pump runs between two levels, and the valve opens as far as the demand needs."""

    parameters: np.ndarray

    def reset(self) -> None:
        """Its only state is whether the pump is on, which is `obs[2]`."""

    def __call__(self, obs: np.ndarray) -> dict[str, Any]:
        low, band = self.parameters
        valve = np.float32([min(obs[1] / (0.07 * math.sqrt(obs[0]) + 1e-6), 100)])
        return {"pump": int(obs[0] < low + band * obs[2]), "valve": valve}


class Case(NamedTuple):
    env: Callable[[], gymnasium.Env]
    controller: Any
    keys: dict[str, Any]


def _scores(
    env: Callable[[], gymnasium.Env], model: Any = None, **playing: Any
) -> dict[str, float]:
    model = model or rl_training.Auto(env=env, info_keys={"action_travel": "sum"})
    scores = model.evaluate(num_episodes=len(SCORING_SEEDS), seed=SCORING_SEEDS[0], **playing)
    unwanted = ("eval_return_std", "eval_episodes")
    return {name: round(value, 3) for name, value in scores.items() if name not in unwanted}


def _reactor() -> Case:
    (priced := Reactor()).over_price = 100.0
    return Case(Reactor, tuned(priced, Setpoint, Reactor.bounds), {"limits": {"too_hot": 0}})


def _level() -> Case:
    controller = tuned(plant := NoisyLevel(), plant.controller, plant.bounds)
    travel = _scores(level, policy=controller)["eval_action_travel"]
    return Case(level, controller, {"limits": {"action_travel": travel}})


def _switches(rooms: int) -> Case:
    return Case(lambda: Switches(rooms), tuned(Switches(rooms), Thermostats, [(292, 296)], 5), {})


def _switch_and_valve() -> Case:
    rule = tuned(SwitchAndValve(), LevelSwitch, [(0.2, 3), (0, 2)], 15)
    return Case(SwitchAndValve, rule, {})


CASES: dict[str, Callable[[], Case]] = {
    "Reactor": _reactor,
    "Level": _level,
    "Switches": lambda: _switches(12),
    "ManySwitches": lambda: _switches(50),
    "SwitchAndValve": _switch_and_valve,
}


def run(case: Case, seed: int, steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start, keys = time.process_time(), case.keys | {"output_dir": folder, "threads": 1}
        result = rl_training.Auto(env=case.env, seed=seed, total_timesteps=steps, **keys).learn()
        minutes = round((time.process_time() - start) / 60, 1)
        best = rl_training.load(result.run_dir, env=case.env)
        scores = {"auto": _scores(case.env, best)}
        scores["classical"] = _scores(case.env, best, policy=case.controller)
    return {"seed": seed, "steps": steps, "minutes": minutes, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="|".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    for name in arguments.cases:
        case = CASES[name]()
        for seed in arguments.seeds:
            print(json.dumps({"plant": name} | run(case, seed, arguments.steps)), flush=True)


if __name__ == "__main__":
    main()
