from typing import Any

from rl_training.run import spec
from rl_training.run.progress import Progress

resolve = spec.resolve


def require_same_run(folder: Any, saved: Any, progress: Any, config: Any) -> None:
    spec.require_same_run(folder, saved, Progress.restored(progress), config)
