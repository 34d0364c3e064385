"""Fill the docs' tables of keys from the settings classes: `python -m docs.reference`."""

import ast
import inspect
import itertools
import json
import re
from pathlib import Path

from rl_training.config import continuous, dataset, discrete, settings, study, train
from rl_training.config.fields import Section

DOCS = Path(__file__).parent

_CLASSES = {
    name: kind
    for module in (continuous, dataset, discrete, settings, study, train)
    for name, kind in vars(module).items()
}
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


def _defaults(kind: type[Section]) -> dict[str, str]:
    defaults = {}
    for name, field in kind.model_fields.items():
        value = field.get_default(call_default_factory=True)
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        defaults[name] = "required" if field.is_required() else f"`{text}`"
    return defaults


def _table(match: re.Match[str]) -> str:
    opening, name, base, closing = match.groups()
    meanings, known = _meanings(_CLASSES[name]), _defaults(_CLASSES[base]) if base else {}
    rows = [
        f"| `{key}` | {default} | {meanings[key]} |\n"
        for key, default in _defaults(_CLASSES[name]).items()
        if known.get(key) != default
    ]
    return f"{opening}| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}{closing}"


def filled(text: str) -> str:
    return _TABLE.sub(_table, text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
