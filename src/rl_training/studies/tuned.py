"""The tuned configs that a study began with. A later release may ship others."""

import json
from pathlib import Path
from typing import Any

from rl_training.config.shipped import shipped_config
from rl_training.run.folder import read_json
from rl_training.storage.atomic import write_text

FILE, FORMAT, VERSION = "tuned-configs.json", "rl-training tuned configs", 1
_ADVICE = ", or is from a newer rl-training. If it is removed, begun runs keep their settings."

Values = dict[str, Any]


def _parse(kept: Any) -> dict[str, Values]:
    if (kept["format"], kept["format_version"]) != (FORMAT, VERSION):
        raise ValueError
    return {name: dict(values) for name, values in kept["configs"].items()}


class TunedConfigs:
    def __init__(self, folder: Path | None = None) -> None:
        kept = None if folder is None else read_json(folder / FILE, _parse, _ADVICE)
        self.recorded, self._configs = kept is not None, kept or {}

    def get(self, algo: str, env_id: str, variant: str | None = None) -> Values:
        if (adopted := self._configs.get(_name(algo, env_id, variant))) is not None:
            return adopted
        if (name := _name(algo, env_id)) not in self._configs:
            shipped = shipped_config(algo, env_id)
            self._configs[name] = shipped.values if shipped else {}
        return self._configs[name]

    def adopt(self, config: Values, variant: str | None = None) -> None:
        """Where a folder has no record, a config that it has run stands for the tuned one."""
        values = {key: value for key, value in config.items() if key not in ("seed", "output_dir")}
        self._configs[_name(values["algo"], values["env_id"], variant)] = values

    def save(self, folder: Path) -> None:
        if self._configs:
            kept = {"format": FORMAT, "format_version": VERSION, "configs": self._configs}
            write_text(folder / FILE, json.dumps(kept, indent=1) + "\n")


def _name(algo: str, env_id: str, variant: str | None = None) -> str:
    return f"{algo} on {env_id}" + ("" if variant is None else f", as {variant}")
