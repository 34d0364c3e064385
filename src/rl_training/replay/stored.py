"""The whole episodes that replay holds, in the environment's units."""

from collections.abc import Iterator

import numpy as np

from rl_training.datasets.recording import Trajectory
from rl_training.replay.replay import AgentReplay
from rl_training.spaces.actions import Actions
from rl_training.spaces.observations import Observations


def stored_episodes(
    replay: AgentReplay, observations: Observations, actions: Actions
) -> Iterator[Trajectory]:
    """If rows span several steps, the newest steps of a running episode are not there yet."""
    settings, fields = replay.settings, replay.fields
    single_steps = replay.is_linked or (settings.n_step_start or settings.n_step) == 1
    order = np.arange(replay.added - len(replay), replay.added) % replay.capacity
    for episode, ended in replay.origins.episodes(order):
        obs, next_obs = replay.encoded(episode, False), replay.encoded(episode, True)
        cuts = []
        if single_steps:  # an episode that was given up has no mark
            cuts = (np.flatnonzero((obs[1:] != next_obs[:-1]).any(1)) + 1).tolist()
        for start, stop in zip([0, *cuts], [*cuts, len(episode)], strict=True):
            whole, rows = single_steps or ended, episode[start:stop]
            seen = np.concatenate([obs[start:stop], next_obs[stop - 1 : stop - 1 + whole]])
            if len(rows := rows if whole else rows[:-1]):
                yield Trajectory(
                    observations.decode_batch(seen[:, : observations.layout.size]),  # no history
                    actions.decode_batch(fields.actions[rows]),
                    replay.origins.rewards[rows].astype(float),
                    whole and bool(fields.terminated[rows[-1]]),
                )
