"""The `TensorEnv`s that come with the library. Importing this module registers their ids."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rl_training.envs.tensor import TensorEnv

Step = tuple[Any, ...]


def _box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def _uniform(n: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(n, dtype=torch.float32)


def cart_pole() -> TensorEnv:
    """Gymnasium's CartPole-v1 (Barto, Sutton and Anderson, 1983), in float32."""
    gravity, cart_mass, pole_mass, half_length, push, seconds = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    mass, track, tilt = cart_mass + pole_mass, 2.4, math.radians(12)

    def reset(n: int) -> Step:
        state = tuple(_uniform(n, -0.05, 0.05) for _ in range(4))
        return state, torch.stack(state, 1)

    def step(state: tuple[Tensor, ...], action: Tensor) -> Step:
        position, speed, angle, spin = state
        sin, cos, force = angle.sin(), angle.cos(), push * (2 * action.float() - 1)
        drive = (force + pole_mass * half_length * spin**2 * sin) / mass
        inertia = half_length * (4 / 3 - pole_mass * cos**2 / mass)
        turning = (gravity * sin - cos * drive) / inertia
        acceleration = drive - pole_mass * half_length * turning * cos / mass
        rates = speed, acceleration, spin, turning
        state = tuple(x + seconds * rate for x, rate in zip(state, rates, strict=True))
        fallen = (state[0].abs() > track) | (state[2].abs() > tilt)
        return state, torch.stack(state, 1), torch.ones_like(position), fallen

    high = [2 * track, math.inf, 2 * tilt, math.inf]
    return TensorEnv(reset, step, _box([-x for x in high], high), Discrete(2))


def pendulum(g: float = 10.0) -> TensorEnv:
    """Gymnasium's Pendulum-v1, in float32. The angle is 0 where the rod is upright."""
    mass, length, most_torque, most_spin, seconds = 1.0, 1.0, 2.0, 8.0, 0.05

    def observe(angle: Tensor, spin: Tensor) -> Tensor:
        return torch.stack([angle.cos(), angle.sin(), spin], 1)

    def reset(n: int) -> Step:
        state = _uniform(n, -math.pi, math.pi), _uniform(n, -1, 1)
        return state, observe(*state)

    def step(state: tuple[Tensor, Tensor], action: Tensor) -> Step:
        (angle, spin), torque = state, action[:, 0].clamp(-most_torque, most_torque)
        cost = angle**2 + 0.1 * spin**2 + 0.001 * torque**2
        turning = 3 * g / (2 * length) * angle.sin() + 3 * torque / (mass * length**2)
        spin = (spin + seconds * turning).clamp(-most_spin, most_spin)
        angle = angle + seconds * spin
        angle = angle - 2 * math.pi * (angle / (2 * math.pi)).round()
        return (angle, spin), observe(angle, spin), -cost, torch.zeros_like(cost, dtype=torch.bool)

    observations = _box([-1, -1, -most_spin], [1, 1, most_spin])
    return TensorEnv(reset, step, observations, _box([-most_torque], [most_torque]))


def heated_tank() -> TensorEnv:
    """A stirred water tank, whose heater must hold a setpoint while a varying flow cools it.

    The heating element lags behind its power, the thermometer is noisy, and `info["overheated"]`
    is 1 in each step that the water is over 2 K too hot. All numbers are in SI units.
    """
    seconds, most_power, inlet, specific_heat = 10.0, 12e3, 288.0, 4186.0  # s, W, K, J/(kg K)
    water_capacity, element_capacity, conductance = 20 * specific_heat, 15e3, 400.0  # J/K, W/K
    flows, sensor_noise = (0.02, 0.05), 0.05  # kg/s, K

    def observe(state: dict[str, Tensor]) -> Tensor:
        reading = state["water"] + sensor_noise * torch.randn_like(state["water"])
        return torch.stack([reading, state["element"], state["flow"], state["setpoint"]], 1)

    def reset(n: int) -> Step:
        water, flow = _uniform(n, 305, 325), _uniform(n, *flows)
        state = {"water": water, "element": water, "flow": flow, "setpoint": _uniform(n, 313, 328)}
        return state, observe(state)

    def step(state: dict[str, Tensor], action: Tensor) -> Step:
        water, element, flow = state["water"], state["element"], state["flow"]
        heating = conductance * (element - water)
        cooling = flow * specific_heat * (water - inlet)
        state = state | {
            "water": water + seconds * (heating - cooling) / water_capacity,
            "element": element + seconds * (action[:, 0] - heating) / element_capacity,
            "flow": (flow + 1e-3 * torch.randn_like(flow)).clamp(*flows),
        }
        error = state["water"] - state["setpoint"]
        never = torch.zeros_like(error, dtype=torch.bool)
        return state, observe(state), -error.abs(), never, {"overheated": (error > 2).float()}

    observations = _box([273, 273, flows[0], 313], [450, 480, flows[1], 328])
    env = TensorEnv(reset, step, observations, _box([0], [most_power]))
    env.metadata["observation_names"] = ["water_K", "element_K", "flow_kg_s", "setpoint_K"]
    env.metadata["action_names"] = ["power_W"]
    return env


gymnasium.register("Tensor/CartPole-v1", f"{__name__}:cart_pole", 475.0, max_episode_steps=500)
gymnasium.register("Tensor/Pendulum-v1", f"{__name__}:pendulum", max_episode_steps=200)
gymnasium.register("Tensor/HeatedTank-v0", f"{__name__}:heated_tank", max_episode_steps=200)
