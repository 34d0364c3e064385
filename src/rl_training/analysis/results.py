"""Finding the runs under some folders, and sorting them into groups that differ only by seed."""

import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_training.config.constraints import excesses
from rl_training.config.reading import read_config
from rl_training.errors import InputError, warn
from rl_training.run.callbacks import BUILT_IN_METRICS, Metrics
from rl_training.run.folder import Line, RunFolder, read_json
from rl_training.studies.running import MANIFEST, read_manifest

EVALUATION, TRAINING = "eval_return_mean", "episode_return_mean"
DIAGNOSTICS = {
    "loss": "Loss",
    "critic_loss": "Critic loss",
    "q_mean": "Mean value",
    "dead_units": "Share of dead units",
    "clipped_targets": "Share of clipped targets",
    "steps_per_second": "Steps per second",
}
_COLUMNS = (EVALUATION, TRAINING, *DIAGNOSTICS)  # of a run's table, after steps and seconds
_MOST_MEASURES = 24
_UNNAMED = "own environment"

# Keys that say where a run was or what it logged, not what it did.
_INCIDENTAL = {"seed", "output_dir", "log_interval", "checkpoint_interval", "tensorboard"}
_INCIDENTAL |= {"device", "backend", "threads", "restore_env", "subprocess_envs"}
# A run from before these keys is like one that leaves them so.
_UNUSED = {"best_metric": EVALUATION, "init_from": None, "dataset": None, "offline_updates": 0}
_UNUSED |= {"max_action_change": None, "precision": "float32"}


@dataclass
class Result:
    folder: RunFolder
    env: str
    seed: Any
    settings: dict[str, Any]  # by dotted key
    table: np.ndarray  # a row for each line of metrics, with NaN for those that it lacks
    variant: str | None  # its name in a study
    measures: tuple[str, ...] = ()  # the user's own metrics, which end the table
    baselines: dict[str, Metrics] = field(default_factory=dict)
    last_line: Metrics = field(default_factory=dict)  # the latest value of each metric
    group: str = ""

    @property
    def limits(self) -> dict[str, float]:
        named = ((key.partition("."), bound) for key, bound in self.settings.items())
        return {name: float(bound) for (section, _, name), bound in named if section == "limits"}

    def last(self, name: str) -> float:
        return self.last_line.get(name, np.nan)

    @property
    def return_name(self) -> str:
        """The metric that scores the run: training's returns stand in if it never evaluates."""
        return EVALUATION if self.settings.get("eval_interval") else TRAINING

    def series(self, name: str) -> np.ndarray:
        """Steps, seconds and values, (3, lines that have this metric)."""
        if name not in (names := _COLUMNS + self.measures):
            return np.zeros((3, 0))
        rows = self.table[:, [0, 1, 2 + names.index(name)]]
        return rows[~np.isnan(rows[:, 2])].T

    @property
    def steps(self) -> int:
        return int(self.table[-1, 0])

    @cached_property
    def returns(self) -> np.ndarray:
        return self.series(self.return_name)[2]

    @property
    def at_goal(self) -> bool:
        goal = self.settings.get("stop_return")
        is_there = isinstance(goal, int | float) and bool(self.returns[-1] >= goal)
        return is_there and not excesses(self.limits, self.last_line)

    @property
    def finished(self) -> bool:
        phases = ("offline_updates", "total_timesteps")
        return self.at_goal or self.steps >= sum(self.settings.get(key, 0) for key in phases)


def _table(lines: list[Line], names: tuple[str, ...]) -> np.ndarray:
    rows = [
        (step, metrics.get("time_elapsed", 0), *(metrics.get(name, np.nan) for name in names))
        for step, metrics in lines
    ]
    return np.array(rows, float).reshape(-1, 2 + len(names))


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + key
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _run_folders(root: Path) -> list[RunFolder]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give run folders, studies, or their parents.")
    found = []
    for path, children, _ in os.walk(root):
        children.sort()
        if (folder := RunFolder(Path(path).resolve())).holds_a_run():
            found.append(folder)
            children.clear()
    if not found:
        raise InputError(f"There is no run in {root}.")
    return found


def _identities(record: Any) -> list[str | None]:
    """The functions that a run was given as `env=` and `eval_env=`, each as `name#digest`."""
    return [record[key] and str(record[key]) for key in ("env", "eval_env")]


def _result(folder: RunFolder, variant: str | None) -> Result:
    """It is filed under the environment that scored it. One that only trained it is a setting."""
    values = read_config(folder.config).values
    if before := folder.auto_keys("before_findings"):  # seeds of one config belong together
        values["algo_kwargs"] = values.get("algo_kwargs", {}) | before
    advice = ", so the run's environment is not known."
    own = read_json(folder.own_environments, _identities, advice)
    env, eval_env = own or (None, None)
    trained_on = env or str(values.get("env_id") or _UNNAMED)
    scored_on = eval_env if eval_env and values.get("eval_interval") else trained_on
    settings = _flat({k: v for k, v in values.items() if k not in _INCIDENTAL and k != "env_id"})
    settings = {key: x for key, x in settings.items() if _UNUSED.get(key, [x]) != x}
    if trained_on != scored_on:
        settings["trained_on"] = trained_on
    lines = folder.read_metrics()
    names = dict.fromkeys(name for _, metrics in lines for name in metrics)
    measures = tuple(name for name in names if name not in BUILT_IN_METRICS)[:_MOST_MEASURES]
    table, baselines = _table(lines, _COLUMNS + measures), folder.read_baselines()
    seed, last = values.get("seed"), {k: x for _, line in lines for k, x in line.items()}
    return Result(folder, scored_on, seed, settings, table, variant, measures, baselines, last)


def _shorten_env_names(results: list[Result]) -> None:
    """A function's digest is shown only where it tells two of one name apart."""
    namesakes = Counter(env.partition("#")[0] for env in {result.env for result in results})
    for result in results:
        if namesakes[name := result.env.partition("#")[0]] == 1:
            result.env = name


def load_results(roots: list[Path]) -> tuple[list[Result], list[str]]:
    """The runs that have a score, and remarks on the others."""
    folders = {folder.path: folder for root in roots for folder in _run_folders(root)}
    studies = {x for path in folders for x in path.parents[:3] if (x / MANIFEST).exists()}
    listed = {x / at: run for x in sorted(studies) for at, run in read_manifest(x).items()}
    results, notes = [], []
    for path, run in listed.items():
        if run.get("error") and any(path.is_relative_to(root.resolve()) for root in roots):
            notes.append(f"{run['variant']}, {path.parent.name}/{path.name} failed. {run['error']}")
    for path in [path for path in listed | folders if path in folders]:  # in the studies' order
        variant = str(listed[path]["variant"]) if path in listed else None
        try:
            result = _result(folders[path], variant)
        except InputError as error:
            warn(f"{path} is left out. {error}")
            continue
        if len(result.returns):
            results.append(result)
        else:
            notes.append(f"{'/'.join(path.parts[-3:])} is left out: it has no score yet.")
    if not results:
        raise InputError("None of these runs has a score yet: no evaluation and no whole episode.")
    if (unnamed := sum(result.env == _UNNAMED for result in results)) > 1:
        notes.append(
            f"{unnamed} runs have no record of their env= function, so their environments cannot "
            f'be told apart. All count as "{_UNNAMED}". If they differ, report on them separately.'
        )
    _shorten_env_names(results)
    _name_groups(results)
    return _without_repeats(results, notes), notes


def differing(settings: list[dict[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all of these."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({shown(each, key) for each in settings}) > 1]


def shown(settings: dict[str, Any], key: str) -> str:
    value = settings.get(key, "")
    return value if isinstance(value, str) else json.dumps(value)


def _name_groups(results: list[Result]) -> None:
    """A variant's name, or else the algorithm's, with what tells it from its namesakes."""
    namesakes = defaultdict(list)
    for result in results:
        namesakes[result.variant or str(result.settings.get("algo")), result.env].append(result)
    for (name, _), runs in namesakes.items():
        keys = differing([run.settings for run in runs])
        for run in runs:
            own = [key for key in keys if key in run.settings]
            pairs = [f"{key.rpartition('.')[2]}={shown(run.settings, key)}" for key in own]
            run.group = f"{name} ({', '.join(pairs)})" if pairs else name


def _without_repeats(results: list[Result], notes: list[str]) -> list[Result]:
    """The same settings and seed give the same run, which must not count as two."""
    kept: dict[tuple[str, str, str], Result] = {}
    for result in results:
        key = (result.group, result.env, str(result.seed))
        if key in kept:
            notes.append(f"{key[0]} on {key[1]} has seed {key[2]} twice. It counts once.")
        kept[key] = max(kept.get(key, result), result, key=lambda run: run.steps)
    return list(kept.values())
