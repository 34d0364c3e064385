"""Logged steps as tensors in the learner's units, with the traces of their past."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_training.agents.agent import Agent
from rl_training.policy.history import History
from rl_training.policy.moves import within_reach
from rl_training.replay.origins import LOGS
from rl_training.spaces.actions import Actions
from rl_training.spaces.layout import ObsLayout

MOST_STEPS = 50_000  # that are studied. Of more, evenly spread pieces are
LONGEST_PIECE = 500  # steps. A longer episode counts as several
MEMORY = 32  # steps that the traces reach back


class Logs(NamedTuple):
    """A row for each step, an episode or a piece of one after another."""

    seen: Tensor  # the features, and then their traces
    actions: Tensor
    rewards: Tensor
    next_obs: Tensor
    terminated: Tensor
    starts: Tensor  # the first row of each piece

    @property
    def obs(self) -> Tensor:
        return self.seen[:, : self.next_obs.shape[1]]

    @property
    def lengths(self) -> Tensor:
        return self.starts.diff(append=torch.tensor([len(self.rewards)]))


def history_for(features: int, actions: Actions) -> History:
    return History(MEMORY, ObsLayout(features), actions)


def action_columns(actions: Actions, chosen: Tensor) -> Tensor:
    """Discrete actions become one-hot vectors."""
    return chosen if actions.continuous else (chosen == torch.arange(actions.size)).to(chosen)


def spread_pieces(episodes: list[np.ndarray]) -> list[np.ndarray]:
    """From the rows of each episode, those of the pieces that are studied."""
    pieces = [x for rows in episodes for x in np.array_split(rows, -(-len(rows) // LONGEST_PIECE))]
    return pieces[:: max(1, -(-sum(map(len, pieces)) // MOST_STEPS))]


def logs_of(
    obs: np.ndarray,
    chosen: np.ndarray,
    rest: list[np.ndarray],
    starts: np.ndarray,
    actions: Actions,
) -> Logs:
    """`rest` are the rewards, the next observations and where episodes terminated."""
    history, firsts = history_for(obs.shape[1], actions), torch.from_numpy(starts)
    present, taken = torch.from_numpy(obs), torch.from_numpy(chosen)
    logs = Logs(
        torch.zeros(len(obs), history.layout.size), taken, *map(torch.from_numpy, rest), firsts
    )  # type: ignore[call-arg]
    logs.obs[:] = present
    for time in range(1, int((lengths := logs.lengths).max())):
        rows, begun = firsts[lengths > time] + time, torch.tensor(True)
        logs.seen[rows] = history.advanced(
            logs.seen[rows - 1], taken[rows - 1], present[rows], begun
        )
    return logs


def _commands(choices: np.ndarray, max_moves: tuple[float, ...]) -> np.ndarray:
    """The actions of an episode, where replay holds them as choices within a bound."""
    actions = torch.from_numpy(choices)
    for time in range(1, len(actions)):
        actions[time] = within_reach(actions[time], actions[time - 1], max_moves)
    return choices


def logs_in_replay(agent: Agent) -> Logs | None:
    """None if it holds none. Its rows must be single decisions of one step each."""
    replay, features = agent.replay, agent.observations.layout.size
    replay.open()
    order = np.arange(replay.added - len(replay), replay.added) % replay.capacity
    episodes = [rows for rows, ended in replay.origins.episodes(order, LOGS) if ended]
    if not episodes:
        return None
    fields, ends = replay.fields, np.cumsum([len(rows) for rows in episodes])
    rows, last = np.concatenate(episodes), ends - 1
    # A row's own `next_obs` is n steps on, except at the end of an episode.
    next_obs, terminated = np.roll(fields.obs[rows, :features], -1, 0), np.zeros(len(rows), bool)
    next_obs[last], terminated[last] = (
        fields.next_obs[rows[last], :features],
        fields.terminated[rows[last]],
    )
    chosen = fields.actions[rows]
    if max_moves := agent.parts.constraints.max_moves:
        chosen = np.concatenate([_commands(x, max_moves) for x in np.split(chosen, ends[:-1])])
    pieces = spread_pieces(np.split(np.arange(len(rows)), ends[:-1]))
    kept, starts = np.concatenate(pieces), np.cumsum([0, *map(len, pieces[:-1])])
    rest = [replay.origins.rewards[rows[kept]], next_obs[kept], terminated[kept]]
    return logs_of(fields.obs[rows[kept], :features], chosen[kept], rest, starts, agent.actions)
