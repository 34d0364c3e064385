"""The managed model, which runs any registered algorithm."""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rl_training.agents.agent import Agent
from rl_training.agents.saving import FilePath, writable
from rl_training.algorithms.registry import AUTO
from rl_training.api.player import BestCheckpoint, Player
from rl_training.config.fields import whole_number
from rl_training.config.settings import fixed_setting
from rl_training.config.train import TrainConfig
from rl_training.envs.factory import EnvFactory
from rl_training.errors import CheckpointError, ConfigError, InputError, warn
from rl_training.run.callbacks import Callback, Callbacks
from rl_training.run.evaluation import Controller
from rl_training.run.folder import RunFolder, TrainResult
from rl_training.run.run import Run
from rl_training.run.state import RunState

Self = TypeVar("Self", bound="ManagedAlgorithm")

_CLASSES: dict[str, type] = {}  # the first that was defined for each algorithm


class ManagedAlgorithm:
    """A model that trains itself. This class takes any registered `algo`, and a subclass one.

    Args:
        config: The run's settings.
        env: A function that returns a new environment or vector environment, in place of `env_id`.
        eval_env: The same for evaluation, where that needs another environment.
        **fields: Keys of `TrainConfig`. They override those of `config`.

    Examples:
        >>> model = rl_training.DQN(env_id="CartPole-v1", total_timesteps=50_000)
        >>> result = model.learn()
        >>> action = rl_training.load(result.run_dir).predict([0.0, 0.1, 0.0, -0.1])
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
        self._take(Run(RunState.new(config, env, eval_env)))

    def _take(self, run: Run, best: BestCheckpoint | None = None) -> None:
        self._run, self._player = run, Player(run, best)
        self.algo_name = type(self).algo_name or run.state.config.algo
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
            copied = copy.deepcopy(vars(self) | {"_in_use": None, "_shown": None}, memo)
        vars(twin).update(copied, _in_use=threading.RLock())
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

    def __init_subclass__(cls, algo: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.algo_name = algo or cls.algo_name
        _CLASSES.setdefault(cls.algo_name, cls)

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        *,
        env: EnvFactory | None = None,
        eval_env: EnvFactory | None = None,
        device: str | None = None,
        backend: str | None = None,
        precision: str | None = None,
        threads: int | str | None = None,
    ) -> Self:
        """As `rl_training.load`, but it returns this class, and refuses another algorithm's run."""
        choices: dict[str, Any] = {"device": device, "backend": backend, "threads": threads}
        choices["precision"] = precision
        run = Run.load(Path(path), env=env, eval_env=eval_env, **choices)
        algo, by_auto = run.state.config.algo, run.state.progress.given_to_auto is not None
        if cls.algo_name not in ("", algo, AUTO):
            problem = f"{path} holds a {algo} run, not {cls.algo_name}. Use rl_training.load."
            raise CheckpointError(problem)
        own, best = _CLASSES.get(AUTO if by_auto else algo, cls), RunFolder(Path(path)).best
        model: Any = object.__new__(own if cls is ManagedAlgorithm else cls)
        model._take(run, BestCheckpoint(best, run.state, **choices) if best.exists() else None)  # noqa: SLF001
        return model

    @property
    def agent(self) -> Agent:
        """The step-wise agent that the run drives."""
        return self._run.state.agent

    @property
    def config(self) -> TrainConfig:
        """The config with every default filled in. `learn` refuses an edit of its mappings."""
        state = self._run.state
        if self._run.stop_request is None:
            state.follow_agent()
        if self._shown is None or self._shown[0] is not state.config:
            if error := self._edit_of_config():
                warn(str(error))
            self._shown = state.config, copy.deepcopy(state.config)
        return self._shown[1]

    @property
    def total_steps(self) -> int:
        """Environment steps since the start of the run, over all environments."""
        return self.agent.total_steps

    def learn(
        self,
        total_timesteps: int | None = None,
        *,
        callbacks: Iterable[Callback] | Callback | None = None,
        progress: bool | None = None,
    ) -> TrainResult:
        """Train. SIGINT, SIGTERM and SIGHUP save a checkpoint, and then raise.

        Args:
            total_timesteps: The step to stop at, counted from the start of the run, so a second
                call continues the first. By default, the config's.
            callbacks: One `Callback` or several.
            progress: Whether to show progress. By default, only in a terminal or a notebook.

        Returns:
            The run's folder, its checkpoints and its last metrics.
        """
        notify = Callbacks(self, callbacks)
        if total_timesteps is not None:
            least = 0 if self._run.state.config.offline_updates else 1
            total_timesteps = whole_number(total_timesteps, "total_timesteps", least)
        with self._alone("learn"):
            if error := self._edit_of_config():
                raise error
            result = self._run.learn(total_timesteps, notify, progress)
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
        """Play greedy episodes. Training is not affected.

        Args:
            num_episodes: By default, the config's `eval_episodes`.
            seed: Episode k is reset with `seed + k`. By default, these are the episodes that the
                best checkpoint is chosen on.
            policy: A function from the bare environment's observation to its action, to play in
                the agent's place. Its `reset()`, if it has one, is called before each episode.

        Returns:
            `eval_return_mean`, `eval_return_std`, `eval_episodes` and the means of any measures.
        """
        with self._alone("evaluate"):
            return self._player.evaluate(num_episodes, seed, policy)

    def add_baseline(self, name: str, policy: Controller) -> dict[str, float]:
        """Score a fixed `policy` as `evaluate` does, and draw it as `name` in the run's report."""
        with self._alone("add_baseline"):
            state = self._run.state
            scores = self._player.evaluate(
                None, None, policy, tracer=(tracer := state.tracer(True))
            )
            state.progress.baselines[str(name)] = scores
            state.progress.baseline_episodes |= {str(name): x.for_plots() for x in tracer.traces}
            state.keep_baselines()
            return dict(scores)

    def trace(
        self, num_episodes: int = 1, seed: int | None = None, policy: Controller | None = None
    ) -> dict[str, np.ndarray]:
        """Play the episodes that `evaluate` would, and return every step of the bare environment.

        Args:
            num_episodes: The number of episodes.
            seed: As for `evaluate`.
            policy: As for `evaluate`.

        Returns:
            Equally long columns, with a row for each step: `episode`, `step`, each measure's value
            in that step, each reading, each command, `reward`, `terminated` and `truncated`.

        Examples:
            >>> pandas.DataFrame(model.trace()).plot(x="step", subplots=True)
        """
        with self._alone("trace"):
            tracer = self._run.state.tracer(for_plots=False)
            self._player.evaluate(num_episodes, seed, policy, tracer=tracer)
            return tracer.columns()

    def estimate(self) -> dict[str, Any]:
        """Judge the policy against the controller that made the run's logs, from the logs alone.

        Returns:
            `verdict` is `better`, `worse` or `unknown`, and `reason` says why. `gain` is the
            policy's mean return less the `logged_return`, with an interval from `low` to `high`.
            `coverage` is the share of the policy's steps that are like logged ones.

        Examples:
            >>> rl_training.load("runs/from-logs").estimate()["verdict"]
        """
        with self._alone("estimate"):
            return self._player.estimate()._asdict()

    def log(self, /, **values: float) -> None:
        """Add numbers to the next line of metrics. Of several with one name, the last counts."""
        self._run.state.log(values)

    def save_dataset(
        self,
        path: FilePath,
        *,
        num_episodes: int | None = None,
        seed: int | None = None,
        policy: Controller | None = None,
    ) -> Path:
        """Write a Minari dataset into the new folder `path`, and return that.

        It holds replay, or with `num_episodes` the episodes that `evaluate` would play.
        """
        with self._alone("save_dataset"):
            self._player.write_dataset(Path(path), num_episodes, seed, policy)
        return Path(path)

    def predict(
        self,
        obs: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """Choose an action. Nothing is stored or learned.

        Args:
            obs: An observation of the bare environment, or a batch of them. The policy applies
                the config's `wrappers` itself.
            deterministic: With False, it explores as training does now.
            action_mask: For discrete actions, a flag for each that is allowed.
            episode_start: One flag, or one for each row. It clears what the policy remembers of
                earlier calls, with `recurrent`, `history`, `action_repeat` or some wrappers.

        Returns:
            An action that the bare environment's `step` takes, or a batch of them.
        """
        step = None if deterministic else self.total_steps
        return self._player.ask(lambda own: own.predict(obs, step, action_mask, episode_start))

    def q_values(self, obs: Any) -> np.ndarray:
        """Each discrete action's expected return at `obs`: (num_actions,), or a batch of those."""
        return self._player.ask(lambda policy: policy.q_values(obs))

    def return_distribution(self, obs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns and their probabilities at `obs`: for C51, (n_atom,), (num_actions, n_atom)."""
        return self._player.ask(lambda policy: policy.return_distribution(obs))

    def save(self, path: FilePath) -> Path:
        """Write the whole run, replay included, to one file at exactly `path`, and return that."""
        file = writable(path)
        with self._alone("save"):
            self._run.state.save(file)
        return file

    def close(self) -> None:
        """Close the environments, as a `with` block does. They are made again when needed."""
        with self._alone("close"):
            self._run.state.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
