"""How each ATen operation is written in primitives."""

import importlib
import pkgutil

from rl_training.compiler.rules.table import DRAWS, RULES

for _file in pkgutil.iter_modules(__path__):  # each fills the table
    importlib.import_module(f"{__name__}.{_file.name}")

__all__ = ["DRAWS", "RULES"]
