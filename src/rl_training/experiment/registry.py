"""Algorithms by name."""

from rl_training.algorithms.registry import (
    AlgorithmSpec,
    get_algorithm_spec,
    list_algorithms,
    register_algorithm,
)

__all__ = ["AlgorithmSpec", "get_algorithm_spec", "list_algorithms", "register_algorithm"]
