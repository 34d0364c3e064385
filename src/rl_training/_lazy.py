"""Package exports that are imported on first use, so that importing a package stays quick."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, homes: Mapping[str, list[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__`. `homes` maps a relative module name to the names in it."""

    def find(name: str) -> Any:
        for home, names in homes.items():
            if home == f".{name}":
                return importlib.import_module(home, package)
            if name in names:
                return getattr(importlib.import_module(home, package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
