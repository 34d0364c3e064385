"""How each ATen operation is written in primitives."""

from rl_training.compiler.rules import (  # noqa: F401 - each fills the table
    activations,
    arithmetic,
    convolutions,
    indexing,
    layers,
    pooling,
    reductions,
    shapes,
)
from rl_training.compiler.rules.table import DRAWS, RULES

__all__ = ["DRAWS", "RULES"]
