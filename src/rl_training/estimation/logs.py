"""Logged steps as tensors in the learner's units, with the traces of their past."""

from collections.abc import Iterable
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

FEWEST_STEPS, MOST_STEPS = 400, 50_000  # that are studied
MOST_COLUMNS = 64  # of features, and of actions
_LONGEST_PIECE = 500  # steps. A longer episode counts as several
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
    def outcomes(self) -> Tensor:
        """What a step did: the change of each feature, and then the reward."""
        return torch.cat([self.next_obs - self.obs, self.rewards[:, None]], dim=1)

    @property
    def lengths(self) -> Tensor:
        return self.starts.diff(append=torch.tensor([len(self.rewards)]))


def can_study(obs: ObsLayout, actions: Actions) -> bool:
    return not obs.images and max(obs.features, actions.size) <= MOST_COLUMNS


def history_for(features: int, actions: Actions) -> History:
    return History(MEMORY, ObsLayout(features), actions)


def action_columns(actions: Actions, chosen: Tensor) -> Tensor:
    """Discrete actions become one-hot vectors."""
    return chosen if actions.continuous else (chosen == torch.arange(actions.size)).to(chosen)


def _pieces(episodes: list[np.ndarray]) -> list[np.ndarray]:
    """From the rows of each episode, those of evenly spread pieces, up to `MOST_STEPS`."""
    pieces = [x for rows in episodes for x in np.array_split(rows, -(-len(rows) // _LONGEST_PIECE))]
    return pieces[:: max(1, -(-sum(map(len, pieces)) // MOST_STEPS))]


def logs_of(columns: Iterable[np.ndarray], starts: np.ndarray, actions: Actions) -> Logs:
    """`columns` are the first five of `Logs`, with the features alone for `seen`."""
    obs, chosen, rewards, next_obs, terminated = map(torch.from_numpy, columns)
    history, firsts = history_for(obs.shape[1], actions), torch.from_numpy(starts)
    seen, begun = torch.zeros(len(obs), history.layout.size), torch.tensor(True)
    logs = Logs(seen, chosen, rewards, next_obs, terminated, firsts)
    logs.obs[:] = obs
    for time in range(1, int((lengths := logs.lengths).max())):
        rows = firsts[lengths > time] + time
        seen[rows] = history.advanced(seen[rows - 1], chosen[rows - 1], obs[rows], begun)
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
    obs, terminated = fields.obs[rows, :features], np.zeros(len(rows), bool)
    next_obs = np.roll(obs, -1, 0)  # a row's own is n steps on, except at the end of an episode
    next_obs[last] = fields.next_obs[rows[last], :features]
    terminated[last] = fields.terminated[rows[last]]
    chosen = fields.actions[rows]
    if max_moves := agent.parts.constraints.max_moves:
        chosen = np.concatenate([_commands(x, max_moves) for x in np.split(chosen, ends[:-1])])
    pieces = _pieces(np.split(np.arange(len(rows)), ends[:-1]))
    kept, starts = np.concatenate(pieces), np.cumsum([0, *map(len, pieces[:-1])])
    columns = obs, chosen, replay.origins.rewards[rows], next_obs, terminated
    return logs_of((column[kept] for column in columns), starts, agent.actions)
