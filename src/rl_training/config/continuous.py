"""To be removed: import settings from `rl_training.algorithms`."""

import pkgutil
from typing import Any


def __getattr__(name: str) -> Any:
    return pkgutil.resolve_name(f"rl_training.algorithms:{name}")
