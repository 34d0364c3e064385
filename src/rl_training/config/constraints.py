"""What a user requires of a policy beside its return: `limits` and `max_action_change`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rl_training.storage.tree import Tree, count

ACTION_TRAVEL = "action_travel"  # a measure of the actions themselves, and no key of `info`


class Limit(NamedTuple):
    name: str
    bound: float
    how: str  # sum, mean or last


def excesses(limits: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    """How far an evaluation is over each limit that it breaks."""
    found = {name: metrics.get(f"eval_{name}", math.inf) - bound for name, bound in limits.items()}
    return {name: excess for name, excess in found.items() if excess > 0}


def breaches(limits: Mapping[str, float], metrics: Mapping[str, float]) -> str:
    """The same as a phrase, which is empty if it keeps them all."""
    return ", and ".join(
        f"{name} is {limits[name] + excess:.4g} against a limit of {limits[name]:g}"
        for name, excess in excesses(limits, metrics).items()
    )


@dataclass(frozen=True)
class Constraints:
    """The same in an agent's terms."""

    limits: tuple[Limit, ...] = ()
    max_moves: tuple[float, ...] = ()  # of each column of an action, in the learner's units
    episode_length: int = 0  # that is expected until an episode has ended
    price_steps: int = 1  # in which a price can grow by a factor of e

    @property
    def needs_last_action(self) -> bool:
        return bool(self.max_moves) or any(limit.name == ACTION_TRAVEL for limit in self.limits)

    def state(self) -> Tree:
        return dataclasses.asdict(self) | {"limits": [list(limit) for limit in self.limits]}

    @classmethod
    def restored(cls, state: Tree | None) -> "Constraints":
        if state is None:
            return cls()
        limits = tuple(Limit(str(name), float(x), str(how)) for name, x, how in state["limits"])
        moves = tuple(map(float, state["max_moves"]))
        if not all(0 < move <= 2 for move in moves):
            raise ValueError("its bound on moves is not valid")
        return cls(limits, moves, count(state["episode_length"]), count(state["price_steps"]) or 1)


UNCONSTRAINED = Constraints()
