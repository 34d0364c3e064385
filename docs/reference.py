"""Fill the manual's tables of keys from the settings classes: `python -m docs.reference`."""

import ast
import inspect
import itertools
import json
import re
from pathlib import Path

from rl_training import algorithms
from rl_training.config import dataset, study, train
from rl_training.config.fields import Section

DOCS = Path(__file__).parent

_ROOTS = [getattr(algorithms, name) for name in algorithms.__all__ if name.endswith("Settings")]
_ROOTS += [train.TrainConfig, train.AtariSettings, dataset.DatasetSettings]
_ROOTS += [study.StudyConfig, study.TuneConfig]
_CLASSES = {kind.__name__: kind for root in _ROOTS for kind in root.__mro__}
_TABLE = re.compile(r"(<!-- keys of (\w+)(?: beyond (\w+))? -->\n).*?(<!-- end -->)", re.DOTALL)


def _meanings(kind: type[Section]) -> dict[str, str]:
    """The string under each field, in this class or in the nearest base that has one."""
    meanings = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(Section)]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for field, text in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                meanings[field.target.id] = " ".join(text.value.value.split())
    return meanings


def _keys(kind: type[Section]) -> dict[str, tuple[str, str]]:
    """Each key's default and meaning."""
    keys, meanings = {}, _meanings(kind)
    for name, field in kind.model_fields.items():
        value = field.get_default(call_default_factory=True)
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        keys[name] = "required" if field.is_required() else f"`{text}`", meanings[name]
    return keys


def _table(match: re.Match[str]) -> str:
    """A table of the keys that the base lacks or describes otherwise, then the other changes."""
    opening, name, base, closing = match.groups()
    keys, known = _keys(_CLASSES[name]), _keys(_CLASSES[base]) if base else {}
    rows, defaults = [], []
    for key, (default, meaning) in keys.items():
        if key not in known or known[key][1] != meaning:
            rows.append(f"| `{key}` | {default} | {meaning} |")
        elif known[key][0] != default:
            defaults.append(f"`{key}: {default[1:]}")
    parts = ["\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])] if rows else []
    if defaults:
        parts.append(f"Changed defaults: {', '.join(defaults)}.")
    if missing := [f"`{key}`" for key in known if key not in keys]:
        parts.append(f"Not available: {', '.join(missing)}.")
    return opening + "".join(f"\n{part}\n" for part in parts) + f"\n{closing}"


def filled(text: str) -> str:
    return _TABLE.sub(_table, text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
