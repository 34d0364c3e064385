"""Reading and writing config files: YAML 1.2 (and so JSON), within limits, with line numbers."""

import contextlib
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import YAMLError

from rl_training.config.fields import (
    COMMA_ADVICE,
    COMMA_NUMBER,
    DOTTED_THOUSANDS,
    DottedThousands,
    reworded,
    spelled,
)
from rl_training.errors import ConfigError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000  # with every alias expanded

_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("null", "bool", "int", "float")}
_FLAGS = {"yes": True, "on": True, "no": False, "off": False, "true": True, "false": False}
# What a code page's bytes become when they are read as UTF-8. They do no harm in a comment.
_NOT_TEXT = re.compile("[\x80-\x84\x86-\x9f\udc80-\udcff]")
_UNTYPED = {"env_kwargs", "wrappers"}  # only the user's code knows what their values should be
_LEADING_ZERO = re.compile(r"0\d+")
_EXCLUSIVE = {"exploration_steps", "exploration_fraction"}


@dataclass
class ConfigSource:
    """Values as they were read, and the line that each key came from."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add the file and the line to an error about one of these keys."""
        try:
            yield
        except ConfigError as error:
            if (located := reworded(error, self._located)) is error:
                raise
            raise located from None

    def _located(self, error: ConfigError) -> ConfigError:
        line = self.lines.get(error.key)
        return error if line is None else _at(self.name, line, str(error))

    def set(self, assignment: str) -> None:
        """Apply `dotted.key=value`, where the value is YAML. With no value, remove the key."""
        dotted, equals, text = assignment.partition("=")
        *parents, last = key = tuple(dotted.strip().split("."))
        if not equals or not all(key):
            raise ConfigError(f"--set {assignment}: write KEY=VALUE, like algo_kwargs.gamma=0.9.")
        section = self.values
        for depth, parent in enumerate(parents):
            parent = _spelling(parent, key[:depth])
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise ConfigError(f"--set {assignment}: {parent} has no keys inside it.")
        last = _spelling(last, tuple(parents))
        if last in _EXCLUSIVE:
            for rival in _EXCLUSIVE:
                section.pop(rival, None)
        changed = tuple(_spelling(part, key[:depth]) for depth, part in enumerate(key))
        section[last] = _Parser(f"--set {dotted}").parse(text, changed)
        if not text:
            del section[last]
        self.lines = {at: line for at, line in self.lines.items() if at[: len(key)] != changed}


def merged(*layers: Mapping[str, Any], parents: tuple[str, ...] = ()) -> dict[str, Any]:
    """Config values, where each layer changes only the keys that it names."""
    values: dict[str, Any] = {}
    for layer in layers:
        named = {_spelling(key, parents): value for key, value in layer.items()}
        if _EXCLUSIVE & named.keys():
            values = {key: value for key, value in values.items() if key not in _EXCLUSIVE}
        for key, value in named.items():
            if isinstance(value, Mapping):
                below = values[key] if isinstance(values.get(key), Mapping) else {}
                value = merged(below, value, parents=(*parents, key))
            values[key] = value
    return values


def _spelling(name: str, parents: tuple[str, ...]) -> str:
    """Our own keys have one spelling. Keys meant for an environment stay as they are."""
    is_ours = [*map(spelled, parents)] in ([], ["algo_kwargs"], ["atari"])
    return spelled(name) if is_ours else name


def _names_in(key: tuple[str, ...]) -> list[str]:
    return ".".join(key).lower().replace("-", "_").split(".")


def _is_untyped(key: tuple[str, ...]) -> bool:
    return bool(_UNTYPED.intersection(_names_in(key)))


def _at(name: str, line: int, problem: str) -> ConfigError:
    where = name if name.startswith("--set") else f"{name}, line {line}"
    return ConfigError(f"{where}: {problem}")


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name
        self._yaml = YAML(typ="safe", pure=True)
        self._values = 0
        self.lines: dict[tuple[str, ...], int] = {}

    def parse(self, source: str, key: tuple[str, ...] = ()) -> Any:
        """`key` is where the value belongs in a config."""
        text = _NOT_TEXT.sub("\ufffd", source)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # ruamel's remarks on style
                self._check_events(text, source)
                documents = [node for node in self._yaml.compose_all(text) if node.value != ""]
        except (YAMLError, AssertionError, OverflowError, UnicodeError) as error:
            raise self._syntax_error(error, text) from None
        if len(documents) > 1:
            raise self._error(documents[1], "a second document begins here. Keep one per file.")
        return self._convert(documents[0], key) if documents else None

    def _syntax_error(self, error: Exception, text: str) -> ConfigError:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if "\\t" in problem:
            problem = "a tab is used for layout. Use spaces"
        elif "'`'" in problem and "```" in text:
            problem = "``` marks code in Markdown. Remove the lines that begin with it"
        elif re.search(r":\xa0|^ *\xa0", text, re.MULTILINE):
            line = next(n for n, row in enumerate(text.split("\n")) if "\xa0" in row)
            problem = "it has a non-breaking space, as pasted text may. Use an ordinary one"
        elif start := getattr(error, "context_mark", None):
            problem += f" ({getattr(error, 'context', '')} from line {start.line + 1})"
        return _at(self._name, line + 1, f"this is not valid YAML: {problem}.")

    def _error(self, node: Any, problem: str) -> ConfigError:
        return _at(self._name, node.start_mark.line + 1, problem)

    def _check_events(self, text: str, source: str) -> None:
        """Stop at the first event past a limit, before a tree is built by recursion."""
        depth = 0
        for count, event in enumerate(YAML(typ="safe", pure=True).parse(text)):
            depth += isinstance(event, events.CollectionStartEvent)
            depth -= isinstance(event, events.CollectionEndEvent)
            self._require_within_limits(event, depth, count // 2)
            if isinstance(event, events.ScalarEvent) and _NOT_TEXT.search(
                source, event.start_mark.index, event.end_mark.index
            ):
                raise self._error(event, "this is not UTF-8 text. Save the file as UTF-8.")

    def _require_within_limits(self, node: Any, depth: int, values: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(node, f"values are nested more than {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise self._error(
                node, f"there are more than {MAX_VALUES:,} values, counting what aliases expand to."
            )

    def _convert(self, node: Any, key: tuple[str, ...], depth: int = 0) -> Any:
        self._values += 1
        self._require_within_limits(node, depth, self._values)
        if node.tag == _TAG + "map" and isinstance(node, nodes.MappingNode):
            return self._mapping(node, key, depth + 1)
        if node.tag == _TAG + "seq" and isinstance(node, nodes.SequenceNode):
            return [self._convert(item, (*key, "[]"), depth + 1) for item in node.value]
        if isinstance(node, nodes.ScalarNode):
            if node.tag in (_TAG + "str", _TAG + "timestamp", _TAG + "value"):
                return node.value if node.style else self._word(node, key)
            if node.tag in _SCALAR_TAGS:
                return self._scalar(node, key)
        raise self._error(node, f"the tag {node.tag} is not allowed. Use plain values.")

    def _word(self, node: Any, key: tuple[str, ...]) -> Any:
        if COMMA_NUMBER.fullmatch(node.value):
            raise self._error(node, f"{'.'.join(key)}: {node.value} {COMMA_ADVICE}.".lstrip(": "))
        word, flag = node.value, _FLAGS.get(node.value.lower())
        if flag is None:
            return word
        if word.lower() not in ("true", "false") and _is_untyped(key):
            meaning = json.dumps(flag)
            advice = f'Write {meaning} if that is meant, or "{word}" in quotes for the text.'
            raise self._error(node, f"{word} could be a flag or a word. {advice}")
        return word if "dataset" in _names_in(key) else flag  # a column may be called `on`

    def _scalar(self, node: Any, key: tuple[str, ...]) -> Any:
        if _LEADING_ZERO.fullmatch(node.value) and _is_untyped(key):
            advice = f'Write {int(node.value)} if that is meant, or "{node.value}" in quotes.'
            raise self._error(node, f"{node.value} could be a number or a code. {advice}")
        if DOTTED_THOUSANDS.fullmatch(node.value):
            return DottedThousands(node.value)
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise self._error(node, f"{node.value[:40]!r} cannot be read as a value.") from None

    def _mapping(self, node: Any, parents: tuple[str, ...], depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                sources = self._convert(value_node, parents, depth)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise self._error(key_node, "<< needs a mapping to merge.")
                    merged = {_spelling(k, parents): v for k, v in source.items()} | merged
                continue
            if not isinstance(key_node, nodes.ScalarNode):
                raise self._error(key_node, "a key must be a plain name.")
            if node.flow_style and key_node.value[:1].isdigit() and value_node.value == "":
                raise self._error(key_node, f"the number before {key_node.value} {COMMA_ADVICE}.")
            name = _spelling(key_node.value, parents)
            if name in own:
                raise self._error(
                    key_node, f"duplicate key {name}, first set on line {lines[name]}. Keep one."
                )
            lines[name] = self.lines[(*parents, name)] = key_node.start_mark.line + 1
            own[name] = self._convert(value_node, (*parents, name), depth)
        return merged | own


def read_config(path: Path) -> ConfigSource:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 1024} kB, the limit for a config.")
    try:  # YAML 1.2 has JSON's encodings, and tells them apart in the same way
        encoding = json.detect_encoding(data)
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").read()
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text: {error}.") from None
    parser = _Parser(str(path))
    values = parser.parse(text)
    if not isinstance(values, dict):
        found = "is empty" if values is None else "does not hold `key: value` lines"
        raise ConfigError(f"{path} {found}. A config needs at least algo and env_id.")
    return ConfigSource(str(path), values, parser.lines)


def to_yaml(values: Mapping[str, Any]) -> str:
    """Text that `read_config` turns into `values` again."""

    def text(representer: Any, value: str) -> Any:
        misread = value.lower() in _FLAGS or COMMA_NUMBER.fullmatch(value)
        style = '"' if misread or not value.isprintable() else None
        return representer.represent_scalar(_TAG + "str", value, style)

    def sequence(representer: Any, items: list[Any]) -> Any:
        flat = not any(isinstance(item, dict | list) for item in items)
        return representer.represent_sequence(_TAG + "seq", items, flow_style=flat)

    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = type("Representer", (yaml.Representer,), {})  # add to no shared class
    yaml.Representer.add_representer(str, text)
    yaml.Representer.add_representer(list, sequence)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    out = io.StringIO()
    yaml.dump(dict(values), out)
    return out.getvalue()
