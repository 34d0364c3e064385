"""A run behind the methods that users call."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rl_training.agents.agent import Agent
from rl_training.agents.saving import FilePath, writable
from rl_training.config.fields import positive_count
from rl_training.config.train import TrainConfig
from rl_training.envs.making import EnvFactory
from rl_training.errors import DamagedCheckpointError
from rl_training.experiment.opening import new_run, run_in_file, run_in_folder
from rl_training.runtime.callbacks import Callback, Callbacks
from rl_training.runtime.folder import RunFolder
from rl_training.runtime.run import Run
from rl_training.runtime.training import Training, TrainResult
from rl_training.storage.file import read_checkpoint

Self = TypeVar("Self", bound="Model")


class Model:
    _run: Run

    def __init__(
        self, config: TrainConfig, env: EnvFactory | None = None, eval_env: EnvFactory | None = None
    ) -> None:
        self._run = new_run(config, env, eval_env)

    @classmethod
    def _around(cls: type[Self], run: Run) -> Self:
        model = cls.__new__(cls)
        model._run = run
        return model

    @property
    def agent(self) -> Agent:
        """The step-wise agent that the run drives."""
        return self._run.agent

    @property
    def config(self) -> TrainConfig:
        """The resolved config."""
        return self._run.config

    @property
    def total_steps(self) -> int:
        return self._run.agent.total_steps

    def learn(
        self,
        total_timesteps: int | None = None,
        *,
        callbacks: Iterable[Callback] | Callback | None = None,
    ) -> TrainResult:
        """Train until `total_timesteps`, counted from the start of the run, so a second call
        continues the first. SIGINT and SIGTERM save a checkpoint, then raise.
        """
        notify = Callbacks(self, callbacks)
        if total_timesteps is not None:
            total_timesteps = positive_count(total_timesteps, "total_timesteps")
        try:
            _ = self.agent.replay
        except DamagedCheckpointError as damage:
            origin = self._run.origin
            if origin is None or origin.fall_back is None:
                raise
            self._run = origin.fall_back(damage)
            _ = self.agent.replay
        return Training(self._run, total_timesteps or self.config.total_timesteps, notify)()

    def stop(self) -> None:
        """End a running `learn` cleanly after its current step. It can be continued."""
        if self._run.halt is not None:
            self._run.halt.requested = True

    def evaluate(
        self, *, num_episodes: int | None = None, seed: int | None = None
    ) -> dict[str, float]:
        """Play greedy episodes, the k-th reset with `seed + k`. Training is not disturbed.

        Without a seed these are the episodes that the best checkpoint is chosen on.
        """
        return self._run.evaluate(num_episodes, seed)

    def predict(
        self,
        obs: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """An action that `env.step` takes, or actions for a batch of observations.

        A recurrent model remembers earlier calls until `episode_start`, apart from training.
        """
        return self.agent.predict(
            obs, deterministic, action_mask=action_mask, episode_start=episode_start
        )

    def q_values(self, obs: Any) -> np.ndarray:
        """For discrete actions, the expected return of each: (num_actions,)."""
        return self.agent.q_values(obs)

    def return_distribution(self, obs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns and their probabilities: for C51, (n_atom,) and (num_actions, n_atom)."""
        return self.agent.return_distribution(obs)

    def save(self, path: FilePath) -> Path:
        """Write the whole run, replay included, to one file at exactly this path."""
        file = writable(path)
        self._run.save(file)
        return file

    def close(self) -> None:
        """Close the environments. New ones are made if they are needed again."""
        self._run.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_run(path: FilePath, **choices: Any) -> Run:
    """The run in a checkpoint, or at a run folder's latest one. `choices` are `Run.restored`'s."""
    restore = functools.partial(Run.restored, **choices)
    if Path(path).is_dir():
        return run_in_folder(RunFolder(Path(path)), restore)
    return run_in_file(read_checkpoint(Path(path)), restore)


def best_checkpoint(path: FilePath) -> Path:
    """The checkpoint itself, or a run folder's best one, or its latest if it has no best."""
    if not Path(path).is_dir():
        return Path(path)
    folder = RunFolder(Path(path))
    return folder.best if folder.best.exists() else folder.latest
