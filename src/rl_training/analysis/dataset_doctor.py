"""What a dataset holds, and whether a run would take it."""

import contextlib

import numpy as np

from rl_training.analysis.doctor import Finding
from rl_training.config.train import TrainConfig
from rl_training.datasets.checks import check, require_numbers, spaces_in
from rl_training.datasets.dataset import Dataset
from rl_training.datasets.reading import settings_of
from rl_training.datasets.summary import summary
from rl_training.envs.factory import EnvMaker, surface_of
from rl_training.errors import InputError
from rl_training.run.environments import is_continuous
from rl_training.run.logs import needs_wrapping, read_logs, require_within
from rl_training.spaces.actions import Actions, actions_for
from rl_training.spaces.observations import observations_for

_MOST_SHOWN = 12  # columns


def _span(values: np.ndarray) -> str:
    return f"{values.min():.4g} to {values.max():.4g}"


def _ranges(dataset: Dataset, array: str, parts: dict) -> str:
    spans = []
    for place, values in parts.items():
        name, flat = ".".join(map(str, (array, *place))), values.reshape(len(values), -1)
        numbered = [f"{name}[{i}]" for i in range(flat.shape[1])]
        names = dataset.columns.get((array, place)) or numbered
        each = zip(names, flat.T, strict=True) if len(names) <= _MOST_SHOWN else [(name, flat)]
        spans += [f"{label} {_span(column)}" for label, column in each]
    return ", ".join(spans)


def _described(dataset: Dataset, actions: Actions) -> list[Finding]:
    steps = slice(None) if dataset.steps is None else dataset.steps
    rewards, terminated = dataset.rewards[steps], dataset.terminated[steps]
    ends = np.flatnonzero((terminated | dataset.truncated[steps])[:-1]) + 1
    returns = np.add.reduceat(rewards, [0, *ends], dtype=float)
    lengths, taken = np.diff([0, *ends, len(rewards)]), dataset.actions[steps]
    ranges = _ranges(dataset, "actions", {(): taken})
    fixed = bool((taken == taken[0]).all())
    return [
        *(Finding(x.topic, "warning" if x.is_loss else "ok", x.text) for x in summary(dataset)),
        Finding("logged_lengths", "ok", _span(lengths)),
        Finding("logged_returns", "ok", f"{returns.mean():.6g} on average, {_span(returns)}"),
        Finding("logged_observations", "ok", _ranges(dataset, "obs", dataset.obs)),
        Finding(
            "logged_actions",
            "warning" if fixed else "ok",
            f"{ranges}, in {actions.space()}" + ". One action shows nothing of others" * fixed,
        ),
    ]


def examine_dataset(config: TrainConfig) -> list[Finding]:
    assert config.dataset is not None
    settings = settings_of(config.dataset)
    try:
        require_numbers(dataset := read_logs(config))
        if config.env_id is None:
            spaces = spaces_in(dataset, settings, is_continuous(config.algo))
        else:
            with contextlib.closing(EnvMaker(config)()) as env:
                surface = surface_of(env)
            is_raw = needs_wrapping(dataset, config, surface)
            spaces = surface.bare_spaces if is_raw else surface.spaces
        actions = actions_for(spaces[1])
        check(dataset, observations_for(spaces[0], actions), actions)
        if config.env_id is not None:
            require_within(dataset, spaces[0])
    except InputError as error:
        return [Finding("dataset", "error", str(error))]
    return _described(dataset, actions)
