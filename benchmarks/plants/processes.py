"""Three of pcgym's plants (Bloor et al., 2024), with setpoints drawn by each reset's seed.

They are all held out. They need `pip install pcgym`, and Python 3.11 or later.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.plants.controllers import PI


class Pairing(NamedTuple):
    """What one actuator's PI loop reads."""

    value: int
    setpoint: int
    slope: float  # roughly, the value's change over the actuator's whole range


@dataclass
class Loops:
    """A PI controller for each actuator."""

    loops: list[PI]
    pairings: list[Pairing]
    low: np.ndarray

    def reset(self) -> None:
        for loop in self.loops:
            loop.reset()

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        pairs = zip(self.loops, self.pairings, strict=True)
        moves = [loop(obs[[at.value, at.setpoint]] / at.slope) for loop, at in pairs]
        return self.low + np.concatenate(moves)


class Process(gymnasium.Env):
    """Each setpoint changes halfway. The cost is pcgym's own: the squared errors, in its units."""

    steps: ClassVar[int] = 60
    model: ClassVar[str]
    duration: ClassVar[float]  # of an episode, in the model's unit of time
    start: ClassVar[list[float]]
    actuators: ClassVar[list[tuple[float, float]]]
    setpoints: ClassVar[dict[str, tuple[float, float]]]
    pairings: ClassVar[list[Pairing]]

    def __init__(self, draw: int = 0) -> None:
        """There is only one `draw`, which is pcgym's parameters."""
        import pcgym

        low, high = np.float32(self.actuators).T
        endless = np.full(len(self.start) + len(self.setpoints), np.inf, np.float32)
        self.action_space, self.observation_space = (
            spaces.Box(low, high),
            spaces.Box(-endless, endless),
        )
        self.bounds = [(-1.5, 2.5), (0, 3.5), (0, 1)] * len(low)  # as `Loop`'s, with no filter
        self._plant = pcgym.make_env(
            {
                "model": self.model,
                "N": self.steps + 1,
                "tsim": self.duration,
                "SP": dict(self.setpoints),
                "x0": np.array(self.start + [0.0] * len(self.setpoints)),
                "a_space": {"low": low, "high": high},
                "o_space": {"low": -endless, "high": endless},
                "normalise_a": False,
                "normalise_o": False,
            }
        )
        self._plant.reset()
        self._engine = engine = self._plant.int_eng  # it would build its solver at every step
        engine.discretise_model = functools.cache(engine.discretise_model)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        plant, half = self._plant, self.steps // 2 + 1
        for name, ends in self.setpoints.items():
            plant.SP[name] = self.np_random.uniform(*ends, 2).repeat(half)
        plant.reset()
        plant.int_eng = self._engine
        plant.state[len(self.start) :] = [values[0] for values in plant.SP.values()]
        return np.float32(plant.state), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self._plant.step(np.asarray(action, float))
        return np.float32(obs), float(reward), terminated, truncated, {}

    def controller(self, parameters: np.ndarray) -> Loops:
        each = zip(self.actuators, parameters.reshape(-1, 3), strict=True)
        loops = [PI(b - a, 10**gain, 10**time, 1, bias) for (a, b), (gain, time, bias) in each]
        return Loops(loops, self.pairings, np.float32(self.actuators)[:, 0])


class Reactor(Process):
    """A stirred tank's concentration, through its coolant's temperature."""

    model, duration = "cstr", 26.0
    start: ClassVar = [0.8, 330.0]
    actuators: ClassVar = [(295, 302)]
    setpoints: ClassVar = {"Ca": (0.85, 0.9)}
    pairings: ClassVar = [Pairing(0, 2, -0.1)]


class FourTanks(Process):
    """The levels of the two upper tanks, through two pumps."""

    model, duration = "four_tank", 1_000.0
    start: ClassVar = [0.141, 0.112, 0.072, 0.42]
    actuators: ClassVar = [(0.1, 10), (0.1, 10)]
    setpoints: ClassVar = {"h3": (0.1, 0.5), "h4": (0.1, 0.3)}
    pairings: ClassVar = [Pairing(3, 5, 0.4), Pairing(2, 4, 0.7)]


class Extraction(Process):
    """The solute that leaves a column of five stages, through its liquid and gas flows."""

    model, duration = "multistage_extraction", 60.0
    start: ClassVar = [0.55, 0.3, 0.45, 0.25, 0.4, 0.2, 0.35, 0.15, 0.25, 0.1]
    actuators: ClassVar = [(5, 500), (10, 1_000)]
    setpoints: ClassVar = {"X5": (0.3, 0.4)}
    pairings: ClassVar = [Pairing(8, 10, 0.5), Pairing(8, 10, -0.1)]


PROCESSES: dict[str, type[Process]] = {
    kind.__name__: kind for kind in (Reactor, FourTanks, Extraction)
}
for _name, _kind in PROCESSES.items():
    gymnasium.register(f"{_name}-v0", _kind, max_episode_steps=_kind.steps)
