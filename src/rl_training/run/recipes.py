"""What `auto` chooses. docs/algorithms/auto.md describes it."""

from typing import Any, NamedTuple

from rl_training.agents.warm_start import shared_settings
from rl_training.algorithms.registry import get_algorithm_spec
from rl_training.algorithms.sac import SACSettings
from rl_training.config.settings import Settings
from rl_training.config.train import TrainConfig
from rl_training.errors import IgnoredKeyError
from rl_training.replay.replay import rows_that_fit
from rl_training.spaces.actions import Actions
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.observations import Observations

Keys = dict[str, Any]

_UPDATES = 400_000  # a run with fewer steps than this may make several updates for each
_ONE_STEP_TAU = 0.2


class Task(NamedTuple):
    """All that a recipe may depend on, beside the budget."""

    obs: ObsLayout
    actions: Actions
    time_limit: int | None
    earlier: tuple[str, Settings] | None = None  # the algorithm and the settings of `init_from`


def _clamp(low: float, value: float, high: float) -> int:
    return round(min(max(value, low), high))


def discount(horizon: float) -> float:
    return round(1 - 1 / horizon, 4)


def horizon_of(task: Task, repeat: int = 1) -> int:
    """In decisions. Values go on past a time limit, so one as long as an episode adds noise.

    Discrete tasks more often pay only at their end, and keep the whole episode in view.
    """
    limit = task.time_limit / repeat if task.time_limit else 1_000
    if limit > 1_000:
        return _clamp(100, limit / 10, 300)
    return _clamp(20, limit / 5 if task.actions.continuous else limit, 100)


def _shared(task: Task, total: int) -> Keys:
    return {
        "gamma": discount(horizon_of(task)),
        "normalize_obs": task.obs.features > 0,
        "normalize_reward": True,
        "v_min": "auto",
        "v_max": "auto",
        "lr_schedule": "linear",
        "layer_norm": True,
        "n_step": 3,
        "noise_repeat": 100,
        "buffer_capacity": _clamp(100_000, total, 1_000_000),
        "learning_starts": _clamp(100, total / 20, 5_000),
    }


def _for_images(task: Task, total: int) -> Keys:
    """Convolutions cost far more than a step, so updates are smaller and rarer."""
    if not task.obs.images:
        return {}
    keys: Keys = {"batch_size": 32, "learning_rate": 5e-4, "hidden_sizes": [256]}
    keys["buffer_capacity"] = _clamp(10_000, total, 200_000)
    if task.actions.continuous:
        return keys | {"train_frequency": 2, "hidden_sizes": [256, 256]}
    keys |= {"train_frequency": 4, "target_update_interval": _clamp(250, total / 100, 1_000)}
    if all(image.stack > 1 and min(image.shape[1:]) >= 64 for image in task.obs.images):
        keys |= {"encoder": "motion", "gamma": 0.99, "train_frequency": 8}
        keys |= {"double": False, "prioritized": True}
        keys |= {"n_step": 3, "n_step_start": 10, "n_step_interval": 300_000}
        keys["buffer_capacity"] = _clamp(keys["buffer_capacity"], total / 5, 500_000)
        keys["target_update_interval"] = _clamp(1_000, total / 250, 4_000)
        keys["weight_averaging"] = _clamp(10, total / 1_000, 1_000)
    return keys


def _critics(task: Task, total: int) -> Keys:
    keys = {"critic": "categorical", "hidden_sizes": [128, 128], "batch_size": 128, "tau": 0.01}
    return _shared(task, total) | keys | {"policy_delay": 2}


def _continuous(task: Task, total: int) -> tuple[str, Keys]:
    features, actions = task.obs.features, task.actions.size
    keys = _critics(task, total) | {"initial_temperature": 0.01}
    if task.obs.images:
        return "sac", keys | {"target_entropy": -0.5 * actions}
    keys |= {"n_step": 1, "tau": _ONE_STEP_TAU, "target_entropy": -actions, "normalize_tails": True}
    # Growing weights slow learning down. That starves a short run, and steadied a long one on Ant.
    is_short = total <= _UPDATES / 2
    keys |= {"n_atom": 101, "weight_norm": is_short, "critic_activation": "elu"}
    # A few features leave little to learn from a step, and a long run has steps enough.
    width = 64 if features <= 4 else 128
    keys |= {"hidden_sizes": [width] * 2, "critic_hidden_sizes": [width] * 3}
    keys["gradient_steps"] = _clamp(1, min(features - 2, _UPDATES / max(total, 1)), 4)
    # Held noise finds distant rewards, but with many actions it only wastes steps.
    keys["noise_repeat"] = _clamp(1, 100 // actions**2, 100)
    if features > 128:  # embeddings would cost much time, and slowed learning on Humanoid
        return "sac", keys | {"learning_rate": 4e-4}
    return "sac", keys | {"embedding_size": 0 if is_short else width // 2}  # they pay off late


def for_falls(task: Task) -> Keys:
    """Longer targets tell of a fall sooner, but include the exploration of every action.

    They need no fast target networks, and their last state is too uncertain for embeddings.
    """
    if (n_step := _clamp(1, 9 // task.actions.size, 3)) == 1:
        return {}
    return {"n_step": n_step, "tau": round(_ONE_STEP_TAU / n_step**2, 3), "embedding_size": 0}


def _discrete(task: Task, total: int) -> tuple[str, Keys]:
    return "c51", _shared(task, total) | {
        "hidden_sizes": [128, 128],
        "target_update_interval": _clamp(50, total / 200, 250),
        "double": True,
        "dueling": True,
        "n_step": 5,
        "batch_size": 128,
        "learning_rate": 5e-4 if total >= 20_000 else 1e-3,
        "train_frequency": _clamp(1, total / 10_000, 4),
        "epsilon_end": 0.01,
        "exploration_steps": total // (10 if task.obs.images else 20),
    }


def _from_logs(task: Task, total: int) -> tuple[str, Keys]:
    if task.actions.continuous:
        return "td3_bc", _critics(task, total) | {"learning_rate": 1e-3, "follow_evidence": True}
    algo, keys = _discrete(task, total)
    return algo, keys | {"conservative": 0.3, "follow_evidence": True, "n_step": 3}


def for_holds(keys: Keys, total: int) -> Keys:
    """Decisions are few, so it explores for longer, and no target may include that exploration."""
    changes = {"n_step": 1, "noise_repeat": min(20, keys["noise_repeat"])}
    decays = "exploration_steps" in keys and "exploration_fraction" not in keys
    return changes | ({"exploration_steps": 2 * total // 5} if decays else {})


def _overridden(algo: str, recipe: Keys, given: Keys) -> Keys:
    """The user's keys win, and those of the recipe that they leave without effect are dropped."""
    kind = get_algorithm_spec(algo).settings
    while True:
        try:
            kind(**recipe | given)
        except IgnoredKeyError as error:
            if error.key[-1] in given or error.key[-1] not in recipe:
                raise
            del recipe[error.key[-1]]
        else:
            return recipe | given


def _recipe(task: Task, offline_updates: int, steps: int) -> tuple[str, Keys]:
    recipe, total = _continuous if task.actions.continuous else _discrete, offline_updates + steps
    algo, keys = (_from_logs if offline_updates else recipe)(task, total)
    keys |= _for_images(task, total)
    if keys["buffer_capacity"] > (room := rows_that_fit(task.obs)):
        keys["buffer_capacity"] = max(1, min(total, room))
    return algo, keys


def rescheduled(
    config: TrainConfig, spaces: tuple[Observations, Actions], given: Keys, planned: int, total: int
) -> Keys:
    """The `algo_kwargs` of a run that was planned for fewer steps than this `total`."""
    task, keys = Task(spaces[0].layout, spaces[1], None), config.algo_kwargs
    (_, old), (_, new) = (_recipe(task, config.offline_updates, n) for n in (planned, total))
    changes = {key: value for key, value in new.items() if keys.get(key) == old[key] != value}
    for key in ("weight_norm", "embedding_size"):  # they belong to the networks
        changes.pop(key, None)
    changes["schedule_steps"] = config.offline_updates + total
    return keys | {k: x for k, x in changes.items() if k in keys and k not in given}


def apply_recipe(config: TrainConfig, task: Task) -> TrainConfig:
    """`config` with an algorithm and its settings in place of `auto`."""
    algo, keys = _recipe(task, config.offline_updates, config.total_timesteps)
    if task.earlier and task.earlier[1].continuous == task.actions.continuous:
        earlier_algo, settings = task.earlier
        if earlier_algo != algo:  # its networks decide, and only its schedules begin anew
            algo, keys = earlier_algo, settings.active()
            keys.pop("schedule_steps", None), keys.pop("epsilon_start", None)
        keys |= shared_settings(settings)
        keys |= {"pessimism": settings.pessimism} if isinstance(settings, SACSettings) else {}
    if config.algo_kwargs.get("recurrent") and task.actions.continuous:
        del keys["batch_size"]  # it would count sequences
        keys.pop("embedding_size", None)
    if "hidden_sizes" in config.algo_kwargs and not task.earlier:
        keys.pop("critic_hidden_sizes", None)  # so that the critics have the user's too
    if "n_step" in config.algo_kwargs or config.offline_updates:
        keys.pop("n_step_start", None)
    keys = _overridden(algo, keys, config.algo_kwargs)
    if (repeat := get_algorithm_spec(algo).settings(**keys).action_repeat) > 1:
        keys |= {"gamma": discount(horizon_of(task, repeat))}
        keys |= {} if config.offline_updates or task.obs.images else for_holds(keys, config.length)
    if task.earlier and task.earlier[1].action_repeat > 1:  # it gives the values their units
        keys |= {"gamma": task.earlier[1].gamma}
    return config.replace(algo=algo, algo_kwargs=keys | config.algo_kwargs)
