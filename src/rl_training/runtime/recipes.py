"""What `auto` chooses. docs/algorithms/auto.md has what each part is worth."""

from typing import Any, NamedTuple

from rl_training.algorithms.registry import BUILT_IN
from rl_training.config.train import TrainConfig
from rl_training.envs.actions import Actions
from rl_training.envs.layout import ObsLayout
from rl_training.errors import IgnoredKeyError

Keys = dict[str, Any]


class Task(NamedTuple):
    """All that a recipe may depend on, beside the budget."""

    obs: ObsLayout
    actions: Actions
    time_limit: int | None


def _between(low: float, value: float, high: float) -> int:
    return round(min(max(value, low), high))


def _shared(task: Task, total: int) -> Keys:
    limit = task.time_limit or 1_000
    horizon = _between(20, limit, 100) if limit <= 1_000 else _between(100, limit / 10, 300)
    return {
        "gamma": round(1 - 1 / horizon, 4),
        "normalize_obs": task.obs.features > 0,
        "normalize_reward": True,
        "v_min": "auto",
        "v_max": "auto",
        "lr_schedule": "linear",
        "layer_norm": True,
        "n_step": 3,
        "buffer_capacity": _between(100_000, total, 1_000_000),
        "learning_starts": _between(100, total / 20, 5_000),
    }


def _continuous(task: Task, total: int) -> Keys:
    return _shared(task, total) | {
        "critic": "categorical",
        "hidden_sizes": [128, 128],
        "batch_size": 128,
        "tau": 0.01,
        "policy_delay": 2,
        "initial_temperature": 0.01,
        "target_entropy": -0.5 * task.actions.size,
        "noise_repeat": 16,
    }


def _discrete(task: Task, total: int) -> Keys:
    return _shared(task, total) | {
        "hidden_sizes": [128, 128],
        "double": True,
        "dueling": True,
        "train_frequency": 2,
        "exploration_steps": total // 10,
        "noise_repeat": 100,
    }


def _overridden(algo: str, recipe: Keys, given: Keys) -> Keys:
    """The user's keys win, and those of the recipe that they leave without effect are dropped."""
    kind = BUILT_IN[algo].settings
    while True:
        try:
            kind(**recipe | given)
        except IgnoredKeyError as error:
            if error.key[-1] in given:
                raise
            del recipe[error.key[-1]]
        else:
            return recipe | given


def chosen(config: TrainConfig, task: Task) -> TrainConfig:
    """`config` with an algorithm and its settings in place of `auto`."""
    algo, recipe = ("sac", _continuous) if task.actions.continuous else ("c51", _discrete)
    keys = _overridden(algo, recipe(task, config.total_timesteps), config.algo_kwargs)
    return config.replace(algo=algo, algo_kwargs=keys)
