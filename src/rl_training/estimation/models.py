"""Models of a plant, each fitted to a resample of its logs, in which a policy can be played.

A step is a network's prediction, plus what that missed in the nearest logged step. The
network gives smooth effects, and the neighbour gives noise, jumps and the ends of episodes.
Its distance tells whether the logs hold anything like that step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rl_training.estimation.ensemble import Ensemble
from rl_training.estimation.logs import Logs, action_columns
from rl_training.estimation.regression import Whitening
from rl_training.spaces.actions import Actions

MODELS = 10

_GROUPS = 40  # of consecutive rows, which are resampled together
_NEIGHBOURS, _POOLS = 1_500, 16  # each step seeks its neighbour in one of several random pools
_OTHER_ACTION = 100.0  # the distance to a step with another discrete action
_LEAST_NOISE = 1e-3  # of logged actions, in the learner's units


class Outcome(NamedTuple):
    obs: Tensor
    rewards: Tensor
    terminated: Tensor
    is_covered: Tensor


class Models:
    """Its methods take and give tensors (models, rollouts, ...)."""

    def __init__(self, logs: Logs, actions: Actions, with_past: bool, rng: torch.Generator) -> None:
        self._logs, self._actions, self._rng = logs, actions, rng
        self._width = (logs.seen if with_past else logs.obs).shape[1]
        groups = torch.randint(_GROUPS, (MODELS, _GROUPS), generator=rng)
        counts = torch.zeros(MODELS, _GROUPS).scatter_add(1, groups, torch.ones(MODELS, _GROUPS))
        sizes = torch.tensor([len(x) for x in logs.rewards.tensor_split(_GROUPS)])
        self._groups = torch.arange(_GROUPS).repeat_interleave(sizes)
        self._obs_scale, seen = Whitening(logs.obs), logs.seen[:, : self._width]
        self._lowest, self._highest = (
            f(torch.cat([logs.obs, logs.next_obs]), 0) for f in (torch.amin, torch.amax)
        )

        outcomes = logs.outcomes
        self._controller, chances = None, counts[:, self._groups]
        self._plant = Ensemble(self._inputs(seen, logs.actions), outcomes, chances, rng)
        self._usual_pools = self._pools(chances)
        if actions.continuous:
            self._controller = Ensemble(seen, logs.actions, torch.ones(1, len(seen)), rng)
            self._noise = self._controller.residuals[0].std(0).clamp(min=_LEAST_NOISE)
        else:  # a rare action's steps must be found too
            taken = logs.actions[:, 0].long()
            chances = chances / taken.bincount()[taken]
        self._keys, self._even_pools = self._key(logs.seen, logs.actions), self._pools(chances)
        self._farthest = self._usual_distance()

    def _pools(self, chances: Tensor) -> Tensor:
        size = min(_NEIGHBOURS, max(chances.shape[1] // 4, 1))
        rows = torch.multinomial(chances, _POOLS * size, True, generator=self._rng)
        return rows.unflatten(1, (_POOLS, size))

    def _inputs(self, seen: Tensor, chosen: Tensor) -> Tensor:
        return torch.cat([action_columns(self._actions, chosen), seen[..., : self._width]], dim=-1)

    def _usual_action(self, seen: Tensor) -> Tensor:
        assert self._controller is not None
        inputs = seen[..., : self._width].flatten(0, -2)
        return self._controller(inputs[None])[0].unflatten(0, seen.shape[:-1])

    def _key(self, seen: Tensor, chosen: Tensor) -> Tensor:
        """A continuous action counts by how far it is from the usual one, in the logs' own noise.

        So a controller without noise covers only its own actions.
        """
        obs = self._obs_scale(seen[..., : self._logs.obs.shape[1]])
        if self._controller is None:
            return torch.cat([obs, _OTHER_ACTION * chosen], dim=-1)
        return torch.cat([obs, (chosen - self._usual_action(seen)) / self._noise], dim=-1)

    def _distances(self, keys: Tensor, pool: Tensor) -> Tensor:
        known = self._keys[pool][..., : keys.shape[-1]]
        return torch.cdist(keys, known, compute_mode="donot_use_mm_for_euclid_dist")

    def _nearest(self, keys: Tensor, pools: Tensor) -> tuple[Tensor, Tensor]:
        pool = pools[:, int(torch.randint(_POOLS, (), generator=self._rng))]
        distances, places = self._distances(keys, pool).min(-1)
        return pool.gather(1, places), distances

    def _usual_distance(self) -> float:
        """From a logged step to the nearest one of another time, at the most."""
        rows = torch.randint(len(self._keys), (MODELS, 100), generator=self._rng)
        distances = self._distances(self._keys[rows], pool := self._even_pools[:, 0])
        distances[self._groups[rows][..., None] == self._groups[pool][:, None]] = math.inf
        return min(1.5 * float(distances.amin(-1).quantile(0.98)), _OTHER_ACTION / 2) + 0.05

    def _outcome(self, seen: Tensor, chosen: Tensor, rows: Tensor, covered: Tensor) -> Outcome:
        missed = self._plant.residuals[torch.arange(MODELS)[:, None], rows]
        changes = self._plant(self._inputs(seen, chosen)) + missed
        obs = (seen[..., : len(self._lowest)] + changes[..., :-1]).clamp(
            self._lowest, self._highest
        )
        return Outcome(obs, changes[..., -1], self._logs.terminated[rows], covered)

    def step(self, seen: Tensor, chosen: Tensor) -> Outcome:
        rows, distances = self._nearest(self._key(seen, chosen), self._even_pools)
        return self._outcome(seen, chosen, rows, distances <= self._farthest)

    def step_as_logged(self, seen: Tensor) -> tuple[Tensor, Outcome]:
        """The logged controller's actions, and what comes of them."""
        obs = self._obs_scale(seen[..., : len(self._lowest)])
        rows, _ = self._nearest(obs, self._usual_pools)
        chosen = self._logs.actions[rows]
        if self._controller is not None:
            chosen = (self._usual_action(seen) + self._controller.residuals[0, rows]).clamp(-1, 1)
        return chosen, self._outcome(seen, chosen, rows, torch.ones_like(rows, dtype=torch.bool))
