"""A run's progress as a bar in a terminal or a notebook, and as lines on stderr."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from rl_training.config.train import TrainConfig
from rl_training.run.callbacks import Callback, Callbacks, Metrics

_QUIET_SECONDS = 30  # the longest that a log file goes without a line
_NOTEBOOK_SECONDS = 0.25  # the shortest between two updates


def _status(metrics: Metrics) -> str:
    parts = {
        "episode_return_mean": "return {:.1f}",
        "eval_return_mean": "evaluation {:.1f}",
        "steps_per_second": "{:,.0f} steps/s",
    }
    return "  ".join(form.format(metrics[name]) for name, form in parts.items() if name in metrics)


class _Bar(Progress):
    """The status has its own line, because a narrow terminal would cut it off beside the bar."""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(task.description) for task in self.tasks if task.description)


class ProgressDisplay(Callback):
    def __init__(self, config: TrainConfig, total: int) -> None:
        console, self._offline = Console(stderr=True), config.offline_updates
        self._bar = _Bar(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            refresh_per_second=4,
            disable=console.is_jupyter or not console.is_terminal,
        )
        self._total, self._in_notebook = self._offline + total, console.is_jupyter
        self._task = self._bar.add_task("", total=self._total)
        self._cell: Any = None  # a notebook's output, which needs no widget extension
        self._said_at, self._latest = time.perf_counter(), Metrics()

    def _position(self, metrics: Metrics) -> float:
        steps = metrics["total_steps"]
        return steps + (self._offline if steps else min(self._offline, metrics["updates"]))

    def _html(self, metrics: Metrics) -> dict[str, str]:
        done = self._position(metrics)
        text = f"{done:,}/{self._total:,}  {_status(self._latest)}"
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        return {"text/html": f"{bar} {text}", "text/plain": text}

    def on_start(self, model: Any, metrics: Metrics) -> None:
        if self._in_notebook:
            from IPython.display import display

            self._cell = display(self._html(metrics), raw=True, display_id=True)
        self._bar.update(self._task, completed=self._position(metrics))
        self._bar.start()

    def on_log(self, model: Any, metrics: Metrics) -> None:
        self._latest |= metrics
        done, quiet = self._position(metrics), time.perf_counter() - self._said_at
        self._bar.update(self._task, completed=done, description=_status(self._latest))
        is_due = quiet > _QUIET_SECONDS or done == self._total
        if self._cell is not None:
            if quiet > _NOTEBOOK_SECONDS or done == self._total:
                self._said_at = time.perf_counter()
                self._cell.update(self._html(metrics), raw=True)
        elif "eval_return_mean" in metrics or (self._bar.disable and is_due):
            self._said_at = time.perf_counter()
            print(f"step {done:>9,}  {_status(metrics)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextlib.contextmanager
def progress_shown(
    wanted: bool | None, config: TrainConfig, total: int, callbacks: Callbacks
) -> Iterator[None]:
    """With `wanted` None, it is shown only in a terminal or a notebook."""
    if wanted is None:
        console = Console(stderr=True)
        wanted = console.is_jupyter or console.is_terminal
    with contextlib.ExitStack() as stack:
        if wanted:
            callbacks.add(stack.enter_context(contextlib.closing(ProgressDisplay(config, total))))
        yield
