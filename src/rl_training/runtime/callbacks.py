"""Hooks into a managed run."""

from collections.abc import Iterable
from typing import Any

from rl_training.errors import InputError, TrainingError, describe

Metrics = dict[str, float]


class Callback:
    """Override any of these. `model` is the running model, and `model.stop()` ends its run.

    Callbacks are not saved: pass them to `learn` again after a load.
    """

    def on_start(self, model: Any, metrics: Metrics) -> None:
        """When `learn` begins."""

    def on_episode_end(self, model: Any, metrics: Metrics) -> None:
        """With `episode_return`, `episode_length`, `env_index` and `total_steps`."""

    def on_log(self, model: Any, metrics: Metrics) -> None:
        """With each line of `metrics.jsonl`."""

    def on_eval(self, model: Any, metrics: Metrics) -> None:
        """With each line that has an evaluation, before `on_log`."""

    def on_end(self, model: Any, metrics: Metrics) -> None:
        """When `learn` is about to return, after the last checkpoint."""


_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


class Callbacks:
    def __init__(self, model: Any, callbacks: Iterable[Callback] | Callback | None) -> None:
        self._model = model
        if not isinstance(callbacks, Iterable):
            callbacks = [] if callbacks is None else [callbacks]
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if isinstance(callback, type) or not any(hasattr(callback, name) for name in _EVENTS):
                raise InputError(f"callbacks takes instances of Callback, not {callback!r}.")

    def listen_to(self, event: str) -> bool:
        """Whether any callback does something at this event."""
        hooks = [getattr(callback, event, None) for callback in self._callbacks]
        return any(getattr(x, "__func__", x) not in (None, getattr(Callback, event)) for x in hooks)

    def __call__(self, event: str, metrics: Metrics) -> None:
        for callback in self._callbacks:
            try:
                if hasattr(callback, event):
                    getattr(callback, event)(self._model, dict(metrics))
            except Exception as error:
                where = f"{type(callback).__name__}.{event}"
                raise TrainingError(f"the callback {where} raised {describe(error)}") from error
