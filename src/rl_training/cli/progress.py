"""A run's progress on stderr: a bar in a terminal, and a line for each evaluation anywhere."""

import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from rl_training.cli.terminal import say
from rl_training.runtime.callbacks import Callback, Metrics

_QUIET_SECONDS = 30  # the longest that a log file goes without a line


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
    def __init__(self, total: int) -> None:
        console = Console(stderr=True)
        self._bar = _Bar(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)
        self._said_at = time.perf_counter()

    def on_start(self, model: Any, metrics: Metrics) -> None:
        self._bar.update(self._task, completed=metrics["total_steps"])
        self._bar.start()

    def on_log(self, model: Any, metrics: Metrics) -> None:
        self._bar.update(self._task, completed=metrics["total_steps"], description=_status(metrics))
        overdue = self._bar.disable and time.perf_counter() - self._said_at > _QUIET_SECONDS
        if overdue or "eval_return_mean" in metrics:
            self._said_at = time.perf_counter()
            say(f"step {metrics['total_steps']:>9,}  {_status(metrics)}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
