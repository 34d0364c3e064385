"""The plants. `draw` decides a plant's parameters, and a reset's seed what happens in an episode.

Even draws are for development, and odd ones are held out. The reward is minus a cost.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.plants.controllers import PI, PriceRule, Thermostat


class Plant(gymnasium.Env, ABC):
    steps: ClassVar[int] = 300  # in an episode
    readings: ClassVar[int]
    bounds: ClassVar[list[tuple[float, float]]]  # of `controller`'s parameters

    def __init__(self, draw: int = 0) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.readings,))
        self.build(np.random.default_rng([draw, *type(self).__name__.encode()]))

    @abstractmethod
    def build(self, rng: np.random.Generator) -> None:
        """Draw the parameters, and set the action space."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def advance(self, action: float) -> float:
        """One step, and its cost."""

    @abstractmethod
    def observe(self) -> list[float]: ...

    @abstractmethod
    def controller(self, parameters: np.ndarray) -> Any: ...

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.float32(self.observe()), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost = self.advance(np.asarray(action).item())
        self.time += 1
        return np.float32(self.observe()), -float(cost), False, self.time == self.steps, {}


class Loop(Plant):
    """One actuator from 0 to `most`. The first two readings are the value and its setpoint."""

    most: float
    span: float  # of the value, between the actuator's limits

    # Powers of ten of the gain times `span`, the integral time and the filter's time; the bias.
    bounds: ClassVar = [(-1.5, 2.5), (0, 3.5), (0, 2), (0, 1)]

    def controller(self, parameters: np.ndarray) -> PI:
        gain, integral_time, filter_time = 10 ** parameters[:3]
        return PI(self.most, gain / self.span, integral_time, filter_time, parameters[3])


class DeadTime(Loop):
    """Heated water reaches its sensor through a pipe. Steps take 5 s, and the cost is in K."""

    readings = 2

    def build(self, rng: np.random.Generator) -> None:
        self.most, self.span = rng.uniform(5e3, 2e4), rng.uniform(30, 50)  # W, K
        self.lag, self.delay = rng.uniform(12, 30), int(rng.integers(8, 21))  # in steps
        self.action_space = spaces.Box(0, self.most, (1,))

    def begin(self) -> None:
        self.rise = self.span * self.np_random.uniform(0.3, 0.7)  # over the inlet's 285 K
        self.pipe = deque([self.rise] * self.delay)
        self.setpoint = self.span * self.np_random.uniform(0.2, 0.8)

    def advance(self, action: float) -> float:
        self.pipe.append(self.span * action / self.most)
        self.rise += (self.pipe.popleft() - self.rise) / self.lag
        error = abs(self.rise - self.setpoint)
        if self.time == self.steps // 2:
            self.setpoint = self.span * self.np_random.uniform(0.2, 0.8)
        return error

    def observe(self) -> list[float]:
        return [285 + self.rise, 285 + self.setpoint]


class HiddenLoad(Loop):
    """A motor's speed under a load that no sensor sees. Steps take 10 ms. The cost is in rad/s."""

    readings = 2

    def build(self, rng: np.random.Generator) -> None:
        self.most, self.span = rng.uniform(20, 80), rng.uniform(200, 400)  # N m, rad/s
        self.lag, self.torque_lag = rng.uniform(20, 50), rng.uniform(2, 5)  # in steps
        self.action_space = spaces.Box(0, self.most, (1,))

    def begin(self) -> None:
        self.setpoint = self.span * self.np_random.uniform(0.2, 0.4)
        self.speed = self.setpoint * self.np_random.uniform(0.9, 1.1)
        self.torque, self.load = 0.5, self.np_random.uniform(0, 0.45)  # as shares of `most`

    def advance(self, action: float) -> float:
        if self.np_random.random() < 0.015:
            self.load = self.np_random.uniform(0, 0.45)
        self.speed += (self.span * (self.torque - self.load) - self.speed) / self.lag
        self.torque += (action / self.most - self.torque) / self.torque_lag
        return abs(self.speed - self.setpoint)

    def observe(self) -> list[float]:
        return [self.speed, self.setpoint]


class NoisyLevel(Loop):
    """A tank's level, from a noisy gauge. Steps take 1 s. The cost, in m, counts valve travel."""

    readings, travel_price = 3, 0.5

    def build(self, rng: np.random.Generator) -> None:
        self.most, self.span = rng.uniform(0.01, 0.04), rng.uniform(3, 5)  # m3/s, m
        self.lag, self.noise = rng.uniform(40, 80), rng.uniform(0.04, 0.1)  # steps, m
        self.action_space = spaces.Box(0, self.most, (1,))

    def begin(self) -> None:
        self.setpoint = self.span * self.np_random.uniform(0.2, 0.4)
        self.level = self.setpoint + self.np_random.uniform(-0.3, 0.3)
        self.valve, self.drain = 0.55, self.np_random.uniform(0.8, 1.2)

    def advance(self, action: float) -> float:
        travel, self.valve = abs(action / self.most - self.valve), action / self.most
        self.drain += 0.01 * (1 - self.drain) + 0.02 * self.np_random.normal()
        outflow = self.drain * math.sqrt(self.level / self.span)
        self.level = max(0.0, self.level + self.span * (self.valve - outflow) / self.lag)
        return abs(self.level - self.setpoint) + self.travel_price * travel

    def observe(self) -> list[float]:
        gauge = self.level + self.noise * self.np_random.normal()
        return [gauge, self.setpoint, self.valve * self.most]


class WrongWay(Loop):
    """A boiler drum's level first falls when feedwater rises. Steps take 2 s. The cost is in m."""

    readings = 2

    def build(self, rng: np.random.Generator) -> None:
        self.most, self.span = rng.uniform(20, 60), rng.uniform(0.6, 1.2)  # kg/s, m
        self.slow, self.fast = rng.uniform(25, 45), rng.uniform(3, 6)  # lags, in steps
        self.shrink = rng.uniform(0.4, 0.7)
        self.action_space = spaces.Box(0, self.most, (1,))

    def begin(self) -> None:
        self.water = self.bubbles = self.np_random.uniform(0.3, 0.7)
        self.setpoint = self.span * self.np_random.uniform(0.2, 0.8)

    def _level(self) -> float:
        return self.span * ((1 + self.shrink) * self.water - self.shrink * self.bubbles)

    def advance(self, action: float) -> float:
        self.water += (action / self.most - self.water) / self.slow
        self.bubbles += (action / self.most - self.bubbles) / self.fast
        error = abs(self._level() - self.setpoint)
        if self.time == self.steps // 2:
            self.setpoint = self.span * self.np_random.uniform(0.2, 0.8)
        return error

    def observe(self) -> list[float]:
        return [self._level(), self.setpoint]


class LatePayoff(Plant):
    """A battery that pays some 600 steps after it is charged. Steps take 60 s.

    It discharges (0), rests (1) or charges (2). The cost is the bill for a demand that comes in
    the dear hours, with prices per kWh.
    """

    steps, readings = 1_440, 4
    bounds: ClassVar = [(0.0, 0.4), (0.0, 0.6)]

    def build(self, rng: np.random.Generator) -> None:
        self.power, self.efficiency = rng.uniform(2e3, 6e3), rng.uniform(0.85, 0.95)  # W
        self.capacity = 60 * self.power * rng.uniform(200, 260)  # J
        self.cheap, self.dear = rng.uniform(0.04, 0.1), rng.uniform(0.4, 0.55)
        self.action_space = spaces.Discrete(3)

    def begin(self) -> None:
        self.energy, self.shift = 0.0, int(self.np_random.integers(-60, 60))

    def _price_and_demand(self) -> tuple[float, float]:
        minute = self.time - self.shift
        if 1_020 <= minute < 1_260:
            return self.dear, self.power
        return self.cheap if 120 <= minute < 420 else 0.25, 0.0

    def advance(self, action: float) -> float:
        price, demand = self._price_and_demand()
        bought = 60 * demand
        if action == 2:
            taken = min(60 * self.power, (self.capacity - self.energy) / self.efficiency)
            self.energy, bought = self.energy + taken * self.efficiency, bought + taken
        elif action == 0:  # what is not used is lost
            given = min(60 * self.power, self.energy)
            self.energy, bought = self.energy - given, max(0.0, bought - given)
        return price * bought / 3.6e6

    def observe(self) -> list[float]:
        return [self.energy, *self._price_and_demand(), 60.0 * self.time]

    def controller(self, parameters: np.ndarray) -> PriceRule:
        return PriceRule(*parameters)


class FastSampling(Plant):
    """A room with an on-off heater, sampled each second. The cost, in K, counts switching."""

    steps, readings = 3_000, 3
    bounds: ClassVar = [(0.0, 1.5), (-1.0, 1.0)]

    def build(self, rng: np.random.Generator) -> None:
        self.lag, self.heater_lag = rng.uniform(1_500, 3_000), rng.uniform(60, 150)  # s
        self.span = rng.uniform(25, 35)  # K above the outside, with the heater on
        self.action_space = spaces.Discrete(2)

    def begin(self) -> None:
        self.outside, self.setpoint = self.np_random.uniform([275, 292], [283, 295])
        self.room = self.setpoint + self.np_random.uniform(-2, 1)
        self.heater, self.on = 0.5, 0.0

    def advance(self, action: float) -> float:
        switched, self.on = action != self.on, action
        self.heater += (action - self.heater) / self.heater_lag
        self.room += (self.outside + self.span * self.heater - self.room) / self.lag
        return abs(self.room - self.setpoint) + 10 * switched

    def observe(self) -> list[float]:
        return [self.room, self.setpoint, self.on]

    def controller(self, parameters: np.ndarray) -> Thermostat:
        return Thermostat(*parameters)


PLANTS: dict[str, type[Plant]] = {
    kind.__name__: kind
    for kind in (DeadTime, HiddenLoad, NoisyLevel, WrongWay, LatePayoff, FastSampling)
}
for _name, _kind in PLANTS.items():
    gymnasium.register(f"{_name}-v0", _kind, max_episode_steps=_kind.steps)
