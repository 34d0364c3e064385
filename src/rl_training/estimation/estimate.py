"""From logs alone: is a policy better than the controller that made them?"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_training.agents.agent import Agent
from rl_training.compiler.torch_state import torch_threads
from rl_training.errors import InputError
from rl_training.estimation.controller import habits_of
from rl_training.estimation.logs import (
    FEWEST_STEPS,
    MOST_COLUMNS,
    Logs,
    can_study,
    history_for,
    logs_in_replay,
)
from rl_training.estimation.models import MODELS, Models, Outcome
from rl_training.policy.policy import Policy

_SIMULATED_STEPS = 50_000  # for each of the two, over all models
_COVERED = 0.95  # the least share of the policy's steps
_DEVIATIONS = 2.3  # Student's t for 95%, with as many samples as there are models
_SMALLEST_GAIN = 0.01  # of the rewards' spread, in each step

Step = Callable[[Tensor], tuple[Tensor, Outcome]]


class NoLogsError(InputError):
    """Replay holds no logged steps."""


class Estimate(NamedTuple):
    """Returns are of an episode. The `gain` of the policy is from `low` to `high`."""

    verdict: str
    reason: str
    gain: float = math.nan
    low: float = -math.inf
    high: float = math.inf
    logged_return: float = math.nan
    coverage: float = math.nan  # the share of its steps that are like logged ones

    def __str__(self) -> str:
        return f"Against the logs' own controller, this policy is: {self.verdict}. {self.reason}"


def _horizons(logs: Logs) -> Tensor:
    """For each piece. One that terminated may have gone on for as long as any other."""
    lengths = logs.lengths
    was_cut = ~logs.terminated[logs.starts + lengths - 1]
    return lengths.where(was_cut, lengths.max() * (1 if was_cut.any() else 2))


def _play(logs: Logs, policy: Policy, pieces: Tensor, step: Step) -> tuple[Tensor, float]:
    """The returns (models, rollouts) from the starts of these pieces, and the coverage."""
    history, seen = history_for(logs.obs.shape[1], policy.actions), logs.seen[logs.starts[pieces]]
    left, returns = _horizons(logs)[pieces], torch.zeros(pieces.shape, dtype=torch.float64)
    steps = covered = 0
    while (running := left > 0).any():
        chosen, outcome = step(seen)
        returns += outcome.rewards * running
        steps, covered = (
            steps + int(running.sum()),
            covered + int(outcome.is_covered[running].sum()),
        )
        left = (left - 1) * ~outcome.terminated
        flat = (x.flatten(0, 1) for x in (seen, chosen, outcome.obs))
        seen = history.advanced(*flat, torch.tensor(True)).view_as(seen)  # type: ignore[call-arg]
    return returns, covered / steps


class _Player:
    def __init__(self, policy: Policy, models: Models) -> None:
        self._policy, self._models = policy, models
        self._memory: np.ndarray | None = None

    def __call__(self, seen: Tensor) -> tuple[Tensor, Outcome]:
        observations, actions = self._policy.observations, self._policy.actions
        obs = seen[..., : observations.layout.size].flatten(0, 1).contiguous().numpy()
        allowed: Any = True
        if observations.has_mask and actions.has_choices:
            masks = observations.decode_batch(obs.round())[observations.mask_key]
            allowed = actions.allowed_batch(masks, np.ones(len(obs), bool))
        chosen, self._memory = self._policy.choose(obs, allowed, self._memory)
        applied = actions.encode_batch(actions.decode_batch(chosen), len(obs), "An action")
        taken = torch.from_numpy(applied).unflatten(0, seen.shape[:2])
        return taken, self._models.step(seen, taken)


def _compared(logs: Logs, policy: Policy) -> Estimate:
    rng, habits = torch.Generator().manual_seed(0), habits_of(logs, policy.actions)
    with_past = habits.controller_remembers or habits.plant_remembers
    models, lengths = Models(logs, policy.actions, with_past, rng), logs.lengths
    rollouts = int(np.clip(_SIMULATED_STEPS / MODELS / float(_horizons(logs).max()), 10, 500))
    order = torch.randperm(len(lengths), generator=rng)
    pieces = order[torch.arange(MODELS * rollouts) % len(order)].view(MODELS, rollouts)
    play = functools.partial(_play, logs, policy, pieces)
    (own, coverage), (usual, _) = play(_Player(policy, models)), play(models.step_as_logged)
    logged = torch.stack([x.sum() for x in logs.rewards.double().split(lengths.tolist())])

    # The models differ by what the logs leave open, and by the chance of their few rollouts.
    paired = own - logged[pieces]
    chance = paired.var(1).mean() / rollouts
    of_models = (paired.mean(1).var() - chance).clamp(min=chance / 4)
    variance = of_models + paired.var() / min(len(logged), paired.numel())
    smallest = _SMALLEST_GAIN * logs.rewards.std() * lengths.double().mean()
    margin = float(_DEVIATIONS * variance.sqrt() + smallest)
    # Where the models miss the controller's own return, they may miss the policy's as far.
    gains = [float(own.mean() - theirs.mean()) for theirs in (usual, logged[pieces])]
    low, high, figures = min(gains) - margin, max(gains) + margin, (float(logged.mean()), coverage)
    if coverage < _COVERED:
        reason = f"The logs hold nothing like {1 - coverage:.0%} of the steps that it would take."
        return Estimate("unknown", reason, math.nan, -math.inf, math.inf, *figures)
    verdict = "better" if low > 0 else "worse" if high < 0 else "unknown"
    reason = f"It gains from {low:.4g} to {high:.4g} on the logs' mean return of {figures[0]:.4g}."
    return Estimate(verdict, reason, gains[1], low, high, *figures)


def estimate(agent: Agent, policy: Policy) -> Estimate:
    """The logs are those in the agent's replay. The policy may be that of another checkpoint."""
    if not can_study(agent.observations.layout, agent.actions):
        reason = f"No estimate is made with images, or over {MOST_COLUMNS} features or actions."
        return Estimate("unknown", reason)
    if agent.settings.action_repeat > 1:
        return Estimate("unknown", "With action_repeat, replay lacks the steps between decisions.")
    with torch_threads(1):
        if (logs := logs_in_replay(agent)) is None:
            raise NoLogsError(
                "An estimate needs logged steps, and replay holds none. Load the folder or the "
                "latest checkpoint of a run with a dataset."
            )
        if len(logs.rewards) < FEWEST_STEPS:
            return Estimate("unknown", f"The logs have fewer than {FEWEST_STEPS} steps.")
        return _compared(logs, policy)
