"""What the random steps of a warm-up show about a task. findings.py turns that into settings."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_training.agents.tape import Tape
from rl_training.compiler.torch_state import torch_threads
from rl_training.estimation.regression import nonlinear_terms, residuals, standardized
from rl_training.policy.history import time_constants
from rl_training.spaces.actions import Actions
from rl_training.spaces.units import OVERLOAD

FEWEST_STEPS = 99  # for any finding

_MEMORY, _MEMORY_OF_MOTION = 32, 4  # steps
_EVIDENCE = 0.2  # the share of a variance that only the past explains
_LONGEST_LAG = 256
_MOST_INPUTS = 100  # with more, a warm-up cannot tell a hidden state from a poor fit
_NOTICEABLE = 0.05  # of a feature's variance
_NOISE = 0.25  # a feature that changes more than this in one step is fast, even if that is noise
_ECHO = 0.05  # the share of a feature that the last actions leave unexplained
_MOVED = 0.1  # the share of a feature's changes, or of the rewards, that the actions explain


class Hidden(NamedTuple):
    """Evidence that the present observation is not enough, and how far back the rest lies."""

    reason: str
    steps: int
    delay: int = 0  # of an action's effect, if that is the evidence


class Pace(NamedTuple):
    moved: int = 1  # steps until any feature that the actions move has changed noticeably
    calm: int = 1  # the same for all features
    pays_late: bool = False  # rewards are sparse, or are prices of actions that follow a schedule
    is_direct: bool = False  # an action moves a feature at once, and has no price


class Survey(NamedTuple):
    terminates: bool
    longest: int  # of the episodes, finished or not
    time_limit: int | None  # the length of the longest that was truncated
    hidden: Hidden | None = None
    pace: Pace = Pace()
    is_rewarding: bool = False  # whether the features explain some of the rewards


class _WarmUp:
    """The steps, an episode after another, with each column in its own standard deviations."""

    def __init__(self, tape: Tape, actions: Actions) -> None:
        episodes = tape.episodes()
        order = np.concatenate(episodes)
        self.times = torch.from_numpy(np.concatenate([np.arange(len(x)) for x in episodes]))
        obs, next_obs, taken, rewards = (
            torch.from_numpy(array[order]).double()
            for array in (tape.before, tape.obs, tape.actions, tape.rewards[:, None])
        )
        obs, next_obs = (x.where(x.abs() < OVERLOAD, obs.median(0).values) for x in (obs, next_obs))
        taken = taken if actions.continuous else (taken == torch.arange(actions.size)).double()
        self.obs, self.actions, self.rewards = map(standardized, (obs, taken, rewards))
        self.next_obs, self.changes = standardized(next_obs), standardized(next_obs - obs)
        self.varies = self.changes.any(0)
        self.action_traces = self._traces(taken, time_constants(_MEMORY))
        self.obs_traces = self._traces(next_obs - obs, [1, 4, 16])

    def _traces(self, values: Tensor, constants: list[int]) -> Tensor:
        """Fading sums of the episode's earlier values."""
        kept, news = 1 - 1 / np.array(constants)[:, None], values.numpy()
        traces = np.zeros((len(news), len(kept), news.shape[1]))
        for step in np.flatnonzero(self.times.numpy()):
            traces[step] = kept * traces[step - 1] + news[step - 1]
        return standardized(torch.from_numpy(traces).flatten(1))

    def lagged(self, now: Tensor, earlier: Tensor, lag: int) -> tuple[Tensor, Tensor]:
        """The pairs of rows that are `lag` steps apart in an episode."""
        inside = self.times[lag:] >= lag
        return now[lag:][inside], earlier[:-lag][inside]

    def lags(self) -> range:
        """Those that half of the steps have in their past."""
        return range(1, min(_LONGEST_LAG, int(self.times.median())) + 1)


def _explained(errors: Tensor, inputs: Tensor) -> Tensor:
    """How much of each column's variance is left in `errors`, and goes with these inputs."""
    return errors.square().mean(0) - residuals(errors, inputs).square().mean(0)


def _delay(warm_up: _WarmUp, errors: Tensor) -> tuple[float, int]:
    """The most that one earlier action explains, and how much earlier that is."""
    pairs = ((warm_up.lagged(errors, warm_up.actions, lag), lag) for lag in warm_up.lags())
    shares = ((float((a.T @ b / len(a)).square().max()), lag) for (a, b), lag in pairs)
    return max(shares, default=(0.0, 0))


def _hidden(warm_up: _WarmUp) -> Hidden | None:
    """Whether the past predicts the next step where the present does not.

    The past also makes up for a poor fit, by extending a smooth motion. So that counts only if
    it holds for the features as a whole. The other signs count for any one feature, but need
    more evidence where the fit has few steps for its size.
    """
    present = torch.cat([warm_up.obs, warm_up.actions], dim=1)
    steps, size = present.shape
    targets = [warm_up.changes, warm_up.rewards, warm_up.action_traces, warm_up.obs_traces]
    left = residuals(torch.cat(targets, 1), present, nonlinear_terms(present, min(steps // 3, 400)))
    changes, rewards, action_traces, obs_traces = left.split([x.shape[1] for x in targets], dim=1)
    outcomes, needed = torch.cat([changes, rewards], 1), _EVIDENCE + size * (size + 1) / steps

    share, delay = _delay(warm_up, outcomes)
    if share > needed and delay > 1:
        return Hidden(f"An action shows {delay} steps later", max(_MEMORY, 2 * delay), delay)
    if (share := float(_explained(outcomes, action_traces).max())) > needed:
        return Hidden(f"Earlier actions explain {share:.0%} of a feature's changes", _MEMORY)
    shares = _explained(changes, torch.cat([action_traces, obs_traces], dim=1))
    now, before = warm_up.lagged(changes, changes, 1)
    jitters = (now * before).mean(0) < -changes.square().mean(0) / 4  # white noise gives -1/2
    if (share := float((shares * jitters).max())) > needed:
        return Hidden(
            f"A feature is noisy, and its past explains {share:.0%} of its changes", _MEMORY
        )
    if (share := float(shares[warm_up.varies].mean())) > _EVIDENCE:
        reason = f"Earlier observations explain {share:.0%} of the features' changes"
        return Hidden(reason, _MEMORY_OF_MOTION)
    if obs_traces.shape[1] * warm_up.actions.shape[1] < steps / 10:
        cues = (warm_up.obs_traces[:, :, None] * warm_up.actions[:, None]).flatten(1)
        terms = nonlinear_terms(present, min(steps // 3, 100))
        if (share := float(_explained(rewards, residuals(cues, present, terms)))) > needed:
            return Hidden(f"Earlier observations explain {share:.0%} of the rewards", _MEMORY)
    return None


def _paid_for(warm_up: _WarmUp, features: Tensor) -> tuple[float, float]:
    """The shares of the rewards that only these features explain, and only the actions."""

    def unexplained(*parts: Tensor) -> float:
        inputs = torch.cat(parts, dim=1)
        terms = nonlinear_terms(inputs, min(len(inputs) // 3, 100))
        return float(residuals(warm_up.rewards, inputs, terms).square().mean())

    obs, actions = warm_up.obs, warm_up.actions
    least = unexplained(obs, actions)
    return unexplained(obs[:, ~features], actions) - least, unexplained(obs) - least


def _pace(warm_up: _WarmUp, delay: int) -> Pace:
    """A feature that echoes the last action does not count."""
    recent = torch.cat([warm_up.actions, warm_up.action_traces[:, : warm_up.actions.shape[1]]], 1)
    counts = warm_up.varies & (residuals(warm_up.next_obs, recent).square().mean(0) > _ECHO)
    if not (counts.any() and warm_up.lags()):
        return Pace()
    pairs = (warm_up.lagged(warm_up.obs, warm_up.obs, lag) for lag in warm_up.lags())
    variogram = torch.stack([(now - before).square().mean(0) / 2 for now, before in pairs])
    still = (variogram - variogram[0] < _NOTICEABLE) & (variogram[0] < _NOISE)
    steps = still.cumprod(0).sum(0).clamp(min=1)
    calm = int(steps[counts].min())

    delayed = warm_up.actions.roll(delay, 0) * (warm_up.times >= delay)[:, None]
    columns = [warm_up.changes, warm_up.actions, torch.cat([warm_up.action_traces, delayed], dim=1)]
    left = residuals(torch.cat(columns, dim=1), warm_up.obs)
    changes, actions, traces = left.split([x.shape[1] for x in columns], dim=1)
    by_changes = _explained(changes, torch.cat([actions, traces], dim=1))
    by_levels = _explained(warm_up.next_obs, warm_up.action_traces)  # noise hides the changes
    moved = counts & (by_changes.maximum(by_levels) > _MOVED)
    if not moved.any():
        return Pace(calm, calm, pays_late=True)
    by_features, by_actions = _paid_for(warm_up, moved)
    is_sparse = (warm_up.rewards.diff(dim=0) == 0).double().mean() > 0.5
    is_scheduled = (counts & ~moved & (variogram[0] < _NOISE)).any()
    pays_late = is_sparse or (is_scheduled and by_actions > by_features)
    is_direct = _explained(changes, actions)[moved].max() > 0.5 and by_actions < _MOVED
    return Pace(int(steps[moved].min()), calm, bool(pays_late), bool(is_direct))


def survey_of(tape: Tape, actions: Actions) -> Survey:
    cut, episodes = tape.ended & ~tape.terminated, tape.episodes()
    limit = max((len(steps) for steps in episodes if cut[steps[-1]]), default=None)
    survey = Survey(bool(tape.terminated.any()), max(map(len, episodes)), limit)
    if tape.obs.shape[1] + actions.size > _MOST_INPUTS:
        return survey
    with torch_threads(1):
        warm_up = _WarmUp(tape, actions)
        if not (warm_up.varies.any() and warm_up.times.any()):
            return survey
        hidden, everything = _hidden(warm_up), torch.ones_like(warm_up.varies)
        pace = _pace(warm_up, hidden.delay if hidden else 0)
        return Survey(*survey[:3], hidden, pace, _paid_for(warm_up, everything)[0] > _MOVED)
