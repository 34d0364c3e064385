"""The public interface as JSON values, and what a later one would break of it.

Each name maps to its parameters as `[name, kind, default]`, or to None if it is not called. Config
keys and flags count as keyword parameters.
"""

import importlib
import inspect
from pathlib import Path

import typer
from pydantic import BaseModel

import rl_training
from rl_training.algorithms import DQNLearner, DQNSettings
from rl_training.cli.app import app
from rl_training.config.study import Range, StudyConfig, TuneConfig
from rl_training.config.train import AtariSettings
from rl_training.experiment.registry import list_algorithms

REQUIRED = "required"
POSITIONAL = ("positional_only", "positional_or_keyword")
BACKEND_HOOKS = {"fused_obstacle", "fused_outputs", "fused_parts", "fused_update", "weights"}
TRAINABLE = ("online", "target", "descend", "step", "move_target", "copy_to_target")

# CHANGELOG.md has the upgrade step for each.
NEW_DEFAULTS = {(key, "'auto'") for key in ("normalize_obs", "normalize_reward", "v_min", "v_max")}


def _shown(default):
    if callable(default):
        return default.__name__
    return repr(str(default) if isinstance(default, Path) else default)


def _parameters(value):
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return [
            [name, "keyword_only", REQUIRED if field.is_required() else _shown(default)]
            for name, field in value.model_fields.items()
            for default in [field.get_default(call_default_factory=True)]
        ]
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception with the built-in constructor
        return None
    return [
        [p.name, p.kind.name.lower(), REQUIRED if p.default is p.empty else _shown(p.default)]
        for p in parameters
    ]


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rl_training")]
    names = {name for base in ours for name in vars(base)}
    names = {name for name in names if name[0] != "_" or name in ("__len__", "__enter__")}
    names -= {"model_config"} | (BACKEND_HOOKS if kind.__name__.endswith("Learner") else set())
    members = {name: _parameters(getattr(kind, name, None)) for name in sorted(names)}
    return members | dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))


def _flags(command):
    return [
        [
            flag,
            "positional_only" if p.param_type_name == "argument" else "keyword_only",
            REQUIRED if p.required else _shown(p.default),
        ]
        for p in command.params
        for flag in p.opts + p.secondary_opts
    ]


def _modules():
    root = Path(rl_training.__file__).parent
    for path in sorted(root.rglob("*.py"), key=lambda path: (len(path.parts), path)):
        parts = [
            part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"
        ]
        if "\n__all__ = " in path.read_text() and parts[:1] != ["fused"]:
            yield importlib.import_module(".".join(["rl_training", *parts]))


def describe(repeat=True):
    """Without `repeat`, a class that several modules export has its members listed once."""
    found, seen = {}, set()
    for module in _modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value)
            if inspect.isclass(value) and (repeat or value not in seen):
                seen.add(value)
                found |= {f"{path}.{member}": p for member, p in _members(value).items()}
    trainable = DQNLearner(DQNSettings(), 1, 2).trainables["q"]
    found |= {f"Trainable.{name}": _parameters(getattr(trainable, name)) for name in TRAINABLE}
    sections = (AtariSettings, StudyConfig, TuneConfig, Range)
    found |= {f"keys of {section.__name__}": _parameters(section) for section in sections}
    found |= {f"algo {name}": None for name in list_algorithms()}
    main = typer.main.get_command(app)
    found["rl-training"] = _flags(main)
    return found | {f"rl-training {name}": _flags(sub) for name, sub in main.commands.items()}


def _broken_calls(old, new):
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in [other[1] for other in new]:
                yield f"no longer takes any {name}"
            continue
        if kind in POSITIONAL:
            now = new[index] if index < len(new) and new[index][1] in POSITIONAL else None
        else:
            now = next((other for other in new if other[0] == name), None)
        by_name = now and now[0] == name and now[1] in ("positional_or_keyword", "keyword_only")
        if not now or not (by_name or kind == "positional_only"):
            yield f"{name} is gone or has moved"
        elif default not in (REQUIRED, now[2]) and (name, now[2]) not in NEW_DEFAULTS:
            yield f"the default of {name} was {default}, and is {now[2]}"
    for index, (name, kind, default) in enumerate(new):
        known = name in [other[0] for other in old]
        known = known or (index < len(old) and old[index][1] == "positional_only")
        if default == REQUIRED and not kind.startswith("var_") and not known:
            yield f"{name} is new and required"


def breaks(old, new):
    """What a program that was written against `old` could trip over in `new`."""
    problems = []
    for name, parameters in old.items():
        if name not in new or (parameters is not None and new[name] is None):
            problems.append(f"{name} is gone")
        elif parameters is not None:
            problems += [f"{name}: {problem}" for problem in _broken_calls(parameters, new[name])]
    return problems
