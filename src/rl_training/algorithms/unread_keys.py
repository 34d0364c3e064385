"""Finding the settings that a learner inherits but cannot read, so that they can be refused.

A learner may first read a key at its millionth update, so watching it run proves nothing. But it
has to name the key in code that its class can reach. If that code could read a key without naming
it, or cannot all be seen, every key counts as read.
"""

import dis
import gc
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rl_training.compiler.trace.sources import is_users
from rl_training.config.fields import Section
from rl_training.config.groups import AGENT_GROUPS
from rl_training.config.settings import Settings

_ANY_KEY = "<any key>"
# The ways to read a key without naming it.
_GLOBALS = {"getattr", "vars", "dict", "eval", "exec", "globals", "__import__", "sys"}
_ATTRIBUTES = {"__dict__", "__getattribute__", "attrgetter", "import_module"}
_ATTRIBUTES |= {"model_dump", "model_dump_json", "active", "architecture"}


def _words(code: CodeType, by_user: bool) -> Iterator[str]:
    """The names and strings in a function."""
    yield from code.co_names
    for constant in code.co_consts:
        for part in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(part, CodeType):
                yield from _words(part, by_user)
            elif isinstance(part, str):
                yield part
    for op, after in itertools.pairwise(dis.get_instructions(code)) if by_user else ():
        iterates = op.argval == "settings" and after.opname == "GET_ITER"
        is_dynamic = op.opname == "LOAD_GLOBAL" and op.argval in _GLOBALS
        if iterates or is_dynamic or op.opname == "IMPORT_NAME" or _ATTRIBUTES & {*code.co_names}:
            yield _ANY_KEY


def _may_read_settings(module: str) -> bool:
    """A class that is made by calling `type` claims to be from `abc` or `types`."""
    return is_users(module) or module.partition(".")[0] in ("rl_training", "abc", "types")


def _reachable_words(settings: type[Settings], *roots: Any) -> set[str]:
    words: set[str] = set()
    waiting, seen = [settings, *roots], {}
    while waiting and _ANY_KEY not in words:
        thing = waiting.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, ModuleType):
            if _may_read_settings(thing.__name__):
                words.add(_ANY_KEY)
        elif isinstance(thing, FunctionType):
            waiting += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
            if _may_read_settings(module := str(thing.__globals__.get("__name__"))):
                words |= (own := set(_words(thing.__code__, is_users(module))))
                public = [word for word in own if not word.startswith("_")]
                waiting += [vars(base).get(word) for base in settings.__mro__ for word in public]
                waiting += map(thing.__globals__.get, own)
        elif isinstance(thing, type):
            for base in thing.__mro__:  # our settings' own checks name keys, but do not use them
                is_group = issubclass(base, Section) and not is_users(base.__module__)
                if _may_read_settings(base.__module__) and not is_group:
                    waiting += vars(base).values()
        else:
            waiting += gc.get_referents(thing)
    return words


def unread_keys(settings: Settings, *code: Any) -> list[str]:
    """The keys of our groups that differ from their defaults, and that `code` cannot read."""
    kind = type(settings)
    exempt = {key for group in AGENT_GROUPS for key in group.model_fields}
    for base in kind.__mro__:
        exempt.update(inspect.get_annotations(base) if is_users(base.__module__) else ())
    fields = {key: field for key, field in kind.model_fields.items() if key not in exempt}
    changed = [key for key, field in fields.items() if getattr(settings, key) != field.default]
    words = _reachable_words(kind, *code) if changed else set()
    return [] if _ANY_KEY in words else [key for key in changed if key not in words]
