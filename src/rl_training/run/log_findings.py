"""What `auto` finds in a run's logs: whether to look at the past, and whether to only imitate."""

from collections.abc import Iterable

import numpy as np

from rl_training.compiler.torch_state import torch_threads
from rl_training.config.train import TrainConfig
from rl_training.datasets.dataset import Chunk
from rl_training.estimation.controller import Habits, action_noise, habits_of
from rl_training.estimation.logs import FEWEST_STEPS, MEMORY, MOST_STEPS, Logs, can_study, logs_of
from rl_training.run.findings import Finding
from rl_training.spaces.actions import Actions
from rl_training.spaces.nesting import nested
from rl_training.spaces.observations import Observations

_LITTLE_NOISE = 0.01  # of the logged actions' variance
_LONGEST_PIECE = 2_000  # steps. The pieces' traces are computed side by side


def _first_steps(chunks: Iterable[Chunk], observations: Observations, actions: Actions) -> Logs:
    parts: list[tuple[np.ndarray, ...]] = []
    for chunk in chunks:
        rows, both = len(chunk.rewards), (chunk.obs, chunk.next_obs)
        obs, next_obs = (observations.encode_batch(nested(x), "obs") for x in both)
        chosen, ended = (
            actions.encode_batch(chunk.actions, rows, "actions"),
            chunk.truncated | chunk.terminated,
        )
        parts.append(
            (obs, chosen, chunk.rewards.astype(np.float32), next_obs, chunk.terminated, ended)
        )
        if sum(len(part[0]) for part in parts) >= MOST_STEPS:
            break
    *columns, ended = (np.concatenate(x)[:MOST_STEPS] for x in zip(*parts, strict=True))
    starts = np.union1d(np.flatnonzero(ended[:-1]) + 1, np.arange(0, len(ended), _LONGEST_PIECE))
    return logs_of(columns, starts, actions)


def _history(habits: Habits) -> Finding:
    if not (habits.controller_remembers or habits.plant_remembers):
        return Finding({}, "The logs show no need for history")
    what = "actions" if habits.controller_remembers else "steps"
    return Finding({"history": MEMORY}, f"The logged {what} depend on the past")


def _imitation(noise: float) -> Finding:
    if noise > _LITTLE_NOISE:
        return Finding({}, "The logs try different actions in like states")
    reason = "The logs try no other actions than their controller's, and can only be imitated"
    return Finding({"alpha": 0.0}, reason)


def findings_in_logs(
    chunks: Iterable[Chunk],
    spaces: tuple[Observations, Actions],
    config: TrainConfig,
    given: set[str],
) -> list[Finding]:
    """`config` has the recipe for logs. The keys that the user has `given` are not decided."""
    (observations, actions), keys = spaces, config.algo_kwargs
    if not can_study(observations.layout, actions):
        return []
    with torch_threads(1):
        if len((logs := _first_steps(chunks, observations, actions)).rewards) < FEWEST_STEPS:
            return []
        habits = habits_of(logs, actions)
        found = [] if "history" in given or keys.get("recurrent") else [_history(habits)]
        # Steps in an environment would try other actions.
        if "alpha" in keys.keys() - given and not config.total_timesteps:
            found.append(_imitation(action_noise(logs, habits.controller_remembers)))
    return found
