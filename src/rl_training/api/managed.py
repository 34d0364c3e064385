"""The managed model, which runs any registered algorithm, and `load`."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rl_training.agents.agent import Agent
from rl_training.agents.builtin import agent_class_for
from rl_training.agents.saving import FilePath, saved_options, saved_spec, writable
from rl_training.algorithms.registry import AUTO, RESERVED, is_auto
from rl_training.config.fields import whole_number
from rl_training.config.settings import fixed_setting
from rl_training.config.train import TrainConfig
from rl_training.envs.making import EnvFactory
from rl_training.errors import CheckpointError, ConfigError, InputError, warn
from rl_training.policy.policy import Policy
from rl_training.run.callbacks import Callback, Callbacks
from rl_training.run.evaluation import Controller
from rl_training.run.opening import open_run
from rl_training.run.progress import ProgressDisplay, is_watched
from rl_training.run.run import Run
from rl_training.run.shipping import BestCheckpoint
from rl_training.run.training import Training, TrainResult
from rl_training.run.writing_out import write_dataset
from rl_training.storage.file import read_checkpoint

Self = TypeVar("Self", bound="ManagedAlgorithm")

_CLASSES: dict[str, type] = {}  # the first that was defined for each algorithm


class ManagedAlgorithm:
    """A run of the algorithm `algo_name`. This class itself takes any registered algorithm.

    Pass a `TrainConfig`, its fields as keywords, or both. `env` is a function that returns a new
    environment or vector environment, in place of `env_id`, and `eval_env` is another for
    evaluation.
    """

    algo_name: str = ""

    def __init__(
        self,
        config: TrainConfig | None = None,
        *,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        **fields: Any,
    ) -> None:
        if config is None:
            if self.algo_name:
                fields.setdefault("algo", self.algo_name)
            config = TrainConfig(**fields)
        elif isinstance(config, TrainConfig):
            config = config.replace(**fields)
        else:
            raise InputError(
                f"The first argument is a TrainConfig, not {config!r}. Pass its fields by name, "
                "as in env_id='CartPole-v1', or read a file with TrainConfig.from_file(path)."
            )
        if self.algo_name not in ("", config.algo):
            raise ConfigError(
                f"{type(self).__name__} runs {self.algo_name}, but the config's algo is "
                f"{config.algo}. Use {_CLASSES.get(config.algo, ManagedAlgorithm).__name__}."
            )
        self._take(Run.new(config, env, eval_env))

    def _take(self, run: Run) -> None:
        self._run, self.algo_name = run, type(self).algo_name or run.config.algo
        self._in_use = threading.RLock()
        self._shown: tuple[TrainConfig, TrainConfig] | None = None  # the run's config, and a copy

    def __setattr__(self, name: str, value: Any) -> None:
        if "_run" in vars(self) and type(self).__init__ is ManagedAlgorithm.__init__:
            fixed = self.agent.settings.fixed_names() | TrainConfig.model_fields.keys()
            if name in fixed and not hasattr(type(self), name):
                raise fixed_setting(f"model.{name}")
        super().__setattr__(name, value)

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with self._alone("deepcopy"):
            vars(twin).update(copy.deepcopy(vars(self) | {"_in_use": None}, memo))
        twin._take(twin._run)
        return twin

    @contextlib.contextmanager
    def _alone(self, method: str) -> Iterator[None]:
        """Threads take turns, but none waits for the whole of another's `learn`."""
        while not self._in_use.acquire(timeout=0.01):
            if self._run.stop_request is not None:
                raise InputError(
                    f"{method} was called while this model is learning already, in another "
                    "thread. Call it from a callback, or call stop() first."
                )
        try:
            yield
        finally:
            self._in_use.release()

    def _edit_of_config(self) -> ConfigError | None:
        """It is reported once, and `config` then shows the run's own values again."""
        if self._shown is None or repr(self._shown[0]) == repr(self._shown[1]):
            return None
        (own, shown), self._shown = self._shown, None
        key = next(key for key, value in own if repr(value) != repr(getattr(shown, key)))
        return fixed_setting(f"model.config.{key}")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = _CLASSES.setdefault(cls.algo_name, cls)
        if known.__module__.startswith("rl_training.") and cls.algo_name not in RESERVED:
            _CLASSES[cls.algo_name] = known if issubclass(cls, known) else cls

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        *,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        device: str | None = None,
        backend: str | None = None,
    ) -> Self:
        """The model in a checkpoint or a run folder. No code in it is run.

        A folder's model acts as its best checkpoint, which is what `export` writes, until it
        learns again. Training goes on from the latest checkpoint.
        """
        run = open_run(path, env=env, eval_env=eval_env, device=device, backend=backend)
        if Path(path).is_dir():
            restore = functools.partial(Run.restored, device=device, backend=backend)
            run.best = BestCheckpoint.beside(Path(path), run.agent, restore)
        algo, by_auto = run.config.algo, run.progress.given_to_auto is not None
        if cls.algo_name not in ("", algo) and not is_auto(cls.algo_name):
            raise CheckpointError(
                f"{path} holds a {algo} run, not {cls.algo_name}. Use rl_training.load."
            )
        own = _CLASSES.get(AUTO if by_auto else algo, cls)
        model: Any = object.__new__(own if cls is ManagedAlgorithm else cls)
        model._take(run)  # noqa: SLF001 (its own class)
        return model

    @property
    def agent(self) -> Agent:
        """The step-wise agent that the run drives."""
        return self._run.agent

    @property
    def config(self) -> TrainConfig:
        """The resolved config. An edit of its mappings is refused at the next `learn`."""
        if self._run.stop_request is None:
            self._run.follow_agent()
        if self._shown is None or self._shown[0] is not self._run.config:
            if error := self._edit_of_config():
                warn(str(error))
            self._shown = self._run.config, copy.deepcopy(self._run.config)
        return self._shown[1]

    @property
    def total_steps(self) -> int:
        return self._run.agent.total_steps

    def learn(
        self,
        total_timesteps: int | None = None,
        *,
        callbacks: Iterable[Callback] | Callback | None = None,
        progress: bool | None = None,
    ) -> TrainResult:
        """Train until `total_timesteps`, counted from the start of the run, so a second call
        continues the first. SIGINT, SIGTERM and SIGHUP save a checkpoint, then raise.

        By default, `progress` is shown only in a terminal or a notebook.
        """
        notify = Callbacks(self, callbacks)
        if total_timesteps is not None:
            least = 0 if self._run.config.offline_updates else 1
            total_timesteps = whole_number(total_timesteps, "total_timesteps", least)
        with self._alone("learn"), contextlib.ExitStack() as stack:
            if error := self._edit_of_config():
                raise error
            self._run = run = self._run.with_replay()
            if total_timesteps:
                run.plan_for(total_timesteps)
            total = run.config.total_timesteps if total_timesteps is None else total_timesteps
            if is_watched() if progress is None else progress:
                notify.add(
                    stack.enter_context(contextlib.closing(ProgressDisplay(run.config, total)))
                )
            result = Training(run, total, notify)()
            if error := self._edit_of_config():  # by a callback
                warn(str(error))
            return result

    def stop(self) -> None:
        """End a running `learn` cleanly after its current step. It can be continued."""
        self._run.stop()

    def evaluate(
        self,
        *,
        num_episodes: int | None = None,
        seed: int | None = None,
        policy: Controller | None = None,
    ) -> dict[str, float]:
        """Play greedy episodes, the k-th reset with `seed + k`. Training is not disturbed.

        Without a seed these are the episodes that the best checkpoint is chosen on. A `policy`,
        from the bare environment's observation to its action, plays in the agent's place. Its
        `reset()`, if it has one, is called before each episode.
        """
        with self._alone("evaluate"):
            return self._run.evaluate(num_episodes, seed, policy)

    def add_baseline(self, name: str, policy: Controller) -> dict[str, float]:
        """Score a fixed policy on the run's evaluation episodes, for a line in its report."""
        with self._alone("add_baseline"):
            self._run.progress.baselines[str(name)] = scores = self.evaluate(policy=policy)
            self._run.keep_baselines()
            return dict(scores)

    def log(self, /, **values: float) -> None:
        """Add numbers to the next line of metrics. Of several with one name, the last counts."""
        self._run.log(values)

    def save_dataset(
        self,
        path: FilePath,
        *,
        num_episodes: int | None = None,
        seed: int | None = None,
        policy: Controller | None = None,
    ) -> Path:
        """Write a Minari dataset into a new folder: replay, or episodes like `evaluate`'s."""
        with self._alone("save_dataset"):
            write_dataset(self._run, Path(path), num_episodes, seed, policy)
        return Path(path)

    def predict(
        self,
        obs: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """An action that `env.step` takes, or actions for a batch of observations.

        Both are the bare environment's: the policy applies the config's `wrappers` itself. If it
        is recurrent, or a wrapper keeps earlier steps, it remembers calls until `episode_start`.
        """
        step = None if deterministic else self.total_steps
        return self._run.ask(lambda policy: policy.predict(obs, step, action_mask, episode_start))

    def q_values(self, obs: Any) -> np.ndarray:
        """For discrete actions, the expected return of each: (num_actions,)."""
        return self._run.ask(lambda policy: policy.q_values(obs))

    def return_distribution(self, obs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns and their probabilities: for C51, (n_atom,) and (num_actions, n_atom)."""
        return self._run.ask(lambda policy: policy.return_distribution(obs))

    def save(self, path: FilePath) -> Path:
        """Write the whole run, replay included, to one file at exactly this path."""
        file = writable(path)
        with self._alone("save"):
            self._run.save(file)
        return file

    def close(self) -> None:
        """Close the environments. New ones are made if they are needed again."""
        with self._alone("close"):
            self._run.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    path: FilePath,
    *,
    env: EnvFactory | None = None,
    eval_env: EnvFactory | None = None,
    device: str | None = None,
    backend: str | None = None,
) -> Any:
    """The model or the step-wise agent that was saved at `path`, ready to go on bit for bit."""
    if not Path(path).is_dir():
        checkpoint = read_checkpoint(Path(path))
        if "run" not in checkpoint.tree:
            if env is not None or eval_env is not None:
                raise InputError(f"{path} holds a step-wise agent, which takes no environment.")
            spec, options = saved_spec(checkpoint), saved_options(checkpoint, device, backend)
            return agent_class_for(spec.settings).restored(checkpoint, spec, options)
    return ManagedAlgorithm.load(path, env=env, eval_env=eval_env, device=device, backend=backend)


def load_policy(path: Path) -> tuple[Policy, bool]:
    """A checkpoint's whole policy, on the CPU, and whether it was trained with action masks."""
    loaded = load(path, device="cpu")
    if isinstance(loaded, Agent):
        return loaded.policy, loaded.masked
    run: Run = loaded._run  # noqa: SLF001 (this module's class)
    if left_out := run.unknown_wrappers():
        raise InputError(
            f"{path} is of an earlier format, which does not record what {left_out[0]} does, so an "
            "export would leave it out. Start a run with the same config, init_from this one and "
            "total_timesteps: 1, and export that."
        )
    return run.policy, run.agent.masked
