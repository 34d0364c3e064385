"""A run's logged steps: their digest, their fit to its environment, and their way into replay.

Logs are of the bare environment, so they go through the config's wrappers as live steps do.
"""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rl_training.config.constraints import ACTION_TRAVEL
from rl_training.config.settings import Settings
from rl_training.config.train import TrainConfig
from rl_training.datasets.dataset import Chunk, Dataset, Parts, refusal
from rl_training.datasets.reading import is_dataset, read_dataset, settings_of
from rl_training.envs.factory import EnvMaker
from rl_training.envs.faults import located
from rl_training.envs.monitor import Monitor, reset_options
from rl_training.envs.statistics import Statistics
from rl_training.envs.wrappers import changing
from rl_training.envs.wrapping import Surface
from rl_training.errors import InputError
from rl_training.spaces.actions import actions_for
from rl_training.spaces.nesting import nested, parts_of

_DIGESTS: dict[object, str] = {}
_REARRANGING = {"select", "flatten", "stack", "time"}


def read_logs(config: TrainConfig) -> Dataset:
    assert config.dataset is not None
    wanted = Settings(info_fields=config.algo_kwargs.get("info_fields", ()))  # `auto` has no class
    keys = [*wanted.info_shapes(), *(key for key in config.limits if key != ACTION_TRAVEL)]
    return read_dataset(settings_of(config.dataset), list(dict.fromkeys(keys)))


def digest_of(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for rows, obs, actions, rewards, next_obs, *flags in dataset.chunks():
        info = dataset.info_at(rows).values()
        for array in (*obs.values(), actions, rewards, *next_obs.values(), *flags, *info):
            digest.update(np.ascontiguousarray(array))  # type: ignore[arg-type]
    return digest.hexdigest()


def digest_now(config: TrainConfig) -> str | None:
    """None if there is no such file. A study asks for each of its runs, so it is read once."""
    assert config.dataset is not None
    name = settings_of(config.dataset).path
    path = Path(name or "").expanduser()
    if name is None or not (path.exists() or (is_dataset(name) and not path.suffix)):
        return None
    status = path.stat() if path.is_file() else None
    version = status and (path.resolve(), status.st_mtime_ns, status.st_size)
    key = repr((config.dataset, config.algo_kwargs.get("info_fields"), [*config.limits])), version
    if status is None or key not in _DIGESTS:
        _DIGESTS[key] = digest_of(read_logs(config))
    return _DIGESTS[key]


def _fits(dataset: Dataset, space: gymnasium.Space) -> bool:
    sizes = {at: math.prod(part.shape or ()) for at, part in parts_of(space).items()}
    return sizes == {at: math.prod(part.shape[1:]) for at, part in dataset.obs.items()}


def needs_wrapping(dataset: Dataset, config: TrainConfig, surface: Surface) -> bool:
    """Logs that have the wrapped shape alone are taken as they are, if no value would change."""
    wrapping, names = surface.wrapping, changing(config.wrappers)
    if wrapping.own:
        raise refusal(
            dataset.name,
            f"env= applies {wrapping.own[0]}, whose running statistics the logs cannot share. "
            "Name it under wrappers instead, or remove it, as features and rewards are scaled.",
        )
    rearranged = {stage["wrapper"] for stage in wrapping.stages if stage["kind"] in _REARRANGING}
    if {name.lower() for name in names} <= {name.lower() for name in rearranged}:
        is_bare = _fits(dataset, surface.bare_spaces[0]) or not _fits(dataset, surface.spaces[0])
        return bool(names) and is_bare
    return True


def require_within(dataset: Dataset, space: gymnasium.Space) -> None:
    """Refuse logs in other units than the environment's, as far as its bounds show that."""
    for place, part in parts_of(space).items():
        values = dataset.obs[place]
        if not isinstance(part, gymnasium.spaces.Box) or values.dtype == np.uint8:
            continue
        sample = values[:: max(1, len(values) // 1_000)].reshape(-1, part.low.size)
        low, high = part.low.astype(float).ravel(), part.high.astype(float).ravel()
        far = (sample < low - (high - low)) | (sample > high + (high - low))
        if (shares := far.mean(0) * (high > low)).max(initial=0) > 0.5:
            at = int(shares.argmax())
            names = dataset.columns.get(("obs", place))
            name = repr(names[at]) if names else f"{at} of {'.'.join(map(str, ('obs', *place)))}"
            raise refusal(
                dataset.name,
                f"the column {name} is about {np.nanmedian(sample[:, at]):.4g}, but the "
                f"environment's observations are from {low[at]:g} to {high[at]:g} there. The logs "
                "and the environment must have the same units and the same order. A wrapper that "
                "rescales belongs under wrappers, where the logs go through it too.",
            )


def _kept(obs: Any) -> Parts:
    return {place: np.array(part) for place, part in parts_of(obs).items()}


class _Playback(gymnasium.Env):
    """It gives the logged steps, and checks that it is sent the logged actions."""

    def __init__(self, surface: Surface) -> None:
        self.observation_space, self.action_space = surface.bare_spaces
        self._actions = actions_for(self.action_space)
        self._dtypes = {at: x.dtype for at, x in parts_of(self.observation_space).items()}
        self.chunk: Chunk
        self.row = self.steps = 0

    def _observation(self, parts: Parts) -> Any:
        return nested({at: parts[at][self.row].astype(kind) for at, kind in self._dtypes.items()})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=0)
        return self._observation(self.chunk.obs), {}

    def step(self, action: Any) -> Any:
        chunk, row, self.steps = self.chunk, self.row, self.steps + 1
        sent, logged = (
            self._actions.encode_batch(x, 1, "actions")
            for x in ([action], chunk.actions[row : row + 1])
        )
        if not (np.abs(sent - logged) <= 2e-3).all():
            raise InputError("One of them changes the actions in a way that cannot be undone.")
        obs, ends = self._observation(chunk.next_obs), (chunk.terminated, chunk.truncated)
        return obs, float(chunk.rewards[row]), *(bool(flags[row]) for flags in ends), {}


class WrappedLogs:
    def __init__(self, dataset: Dataset, config: TrainConfig, surface: Surface) -> None:
        self._dataset, self._playback = dataset, _Playback(surface)
        self._names = changing(config.wrappers)
        timed: gymnasium.Env = self._playback
        if surface.bare_time_limit:
            timed = gymnasium.wrappers.TimeLimit(timed, surface.bare_time_limit)
        # What a sticky action did is in the logs already.
        kept = [each for each in config.wrappers if each["name"].lower() != "stickyaction"]
        self._env = EnvMaker(config.replace(wrappers=kept), lambda: timed)()
        self._commands = actions_for(surface.bare_spaces[1])
        self._actions = actions_for(surface.spaces[1])

    def gather(self) -> Statistics | None:
        """The running statistics that the wrappers have after all the logs, if they keep any."""
        if not isinstance(self._env, Monitor) or self._env.statistics() is None:
            return None
        for _ in self.chunks(None):
            pass
        return self._env.statistics()

    def chunks(self, frozen: Statistics | None) -> Iterator[Chunk]:
        options = reset_options(frozen, True) if isinstance(self._env, Monitor) else None
        last: Any = None  # of an episode that goes on in the next chunk
        for chunk in self._dataset.chunks():
            try:
                wrapped, last = self._wrapped(chunk, options, last)
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else located(error)
                raise refusal(
                    self._dataset.name,
                    f"its steps cannot go through the wrappers {', '.join(self._names)}. {cause}",
                ) from error
            yield wrapped

    def _wrapped(self, chunk: Chunk, options: Any, last: Any) -> tuple[Chunk, Any]:
        env, playback, rows = self._env, self._playback, len(chunk.rewards)
        encoded = self._commands.encode_batch(chunk.actions, rows, "actions")
        playback.chunk, before, after, rewards = chunk, [], [], np.zeros(rows)
        for row in range(rows):
            playback.row = row
            if last is None:
                last = _kept(env.reset(options=options)[0])
            before.append(last)
            playback.steps = 0
            obs, rewards[row], *_ = env.step(self._actions.decode(encoded[row]))
            if playback.steps != 1:
                raise InputError("One of them holds an action for several steps.")
            after.append(last := _kept(obs))
            if chunk.terminated[row] or chunk.truncated[row]:
                last = None
        obs, next_obs = (
            {place: np.array([one[place] for one in each]) for place in each[0]}
            for each in (before, after)
        )
        actions = self._actions.decode_batch(encoded)
        return chunk._replace(obs=obs, actions=actions, rewards=rewards, next_obs=next_obs), last
