"""The part of a policy that stands for a config's wrappers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_training.envs.statistics import Statistics
from rl_training.envs.wrapping import Wrapping, changes_in
from rl_training.errors import InputError
from rl_training.policy.stages import Stages
from rl_training.spaces.actions import actions_from
from rl_training.spaces.nesting import nested
from rl_training.spaces.observations import Observations, observations_from


class Wrappers:
    """`statistics` gives those that evaluation is frozen at."""

    def __init__(self, wrapping: Wrapping, statistics: Callable[[], Statistics]) -> None:
        self.wrapping, self.statistics = wrapping, statistics
        self.stages = Stages(wrapping.stages)
        self.readings: Observations | None = None  # unless they are the agent's observations
        if wrapping.stages:
            self.readings = observations_from(wrapping.readings)
        self.commands = actions_from(wrapping.commands) if wrapping.commands else None
        precise = any(leaf.get("dtype") == "float64" for leaf in wrapping.readings)
        self.dtype = np.float64 if precise else np.float32

    def require_held(self) -> None:
        wrapping, changed = self.wrapping, changes_in(self.statistics())
        if own := [*wrapping.own_scaling, *sorted(changed & {*wrapping.own})]:
            raise InputError(
                f"This run's env= applies {own[0]}, whose running statistics no new copy of that "
                "environment has. So it is not known whether these readings are before or after "
                "it. Name NormalizeObservation under wrappers, or leave scaling to normalize_obs, "
                f"and the policy holds it. model.agent.predict takes what {own[0]} gives."
            )
        if unheld := [*wrapping.unheld, *sorted(changed)]:
            raise InputError(
                f"The wrapper {unheld[0]} changes readings or commands with code that a policy "
                "cannot hold. Apply it inside the environment, in env= or in its registered id, "
                "and the policy then takes what it gives. model.agent.predict takes what all "
                "wrappers give, and answers with the action for them."
            )

    def apply(
        self, readings: Any, history: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """`Stages` on checked readings, as arrays. The observations are always a batch.

        A history of another number of rows is dropped, and so are its rows in `starts`.
        """
        assert self.readings is not None
        given = self.readings.values_in(readings)
        parts = {at: torch.from_numpy(np.array(x, self.dtype)) for at, x in given.items()}
        rows = len(next(iter(parts.values())))
        if history is None or len(history) != rows:
            history = np.zeros((rows, self.stages.size), self.dtype)
        if starts is not None:
            history = history * ~starts[:, None]
        past = torch.from_numpy(history)
        parts, following, deciding = self.stages(parts, past, self.statistics())
        obs = nested({place: part.numpy() for place, part in parts.items()})
        return obs, following.numpy(), None if deciding is None else deciding.numpy()
