"""The tuned configs that come with the package."""

from collections.abc import Iterator
from pathlib import Path

from rl_training.config.reading import ConfigSource, read_config


def _root() -> Path:
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "_configs"
    return in_wheel if in_wheel.is_dir() else package.parent.parent / "configs"


def shipped_configs(algo: str) -> Iterator[ConfigSource]:
    for path in sorted(_root().glob("*/*.yaml")):
        if path.parent.name == algo:
            yield read_config(path)


def shipped_config(algo: str, env_id: str) -> ConfigSource | None:
    """Where a task has several, the one that is named for a CPU, or else the first."""
    found = [s for s in shipped_configs(algo) if s.values["env_id"].lower() == env_id.lower()]
    return max(found, key=lambda source: source.name.endswith("_cpu.yaml"), default=None)
