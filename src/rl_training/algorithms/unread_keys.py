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
from rl_training.config.groups import AGENT_GROUPS
from rl_training.config.settings import Settings

_OUR_LEARNERS = ("rl_training.algorithms", "rl_training.networks", "rl_training.config")
_READS_ANY_KEY = {"getattr", "__getattribute__", "attrgetter", "vars", "__dict__", "dict", "eval"}
_READS_ANY_KEY |= {"exec", "model_dump", "model_dump_json", "active", "architecture"}
_READS_ANY_KEY |= {"import_module", "__import__", "modules", "globals"}


def _words(code: CodeType, by_user: bool) -> Iterator[str]:
    """The names and strings in a function, and `*` if it can read a key that it does not name."""
    yield from code.co_names
    for constant in code.co_consts:
        for part in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(part, CodeType):
                yield from _words(part, by_user)
            elif isinstance(part, str):
                yield part
    for op, following in itertools.pairwise(dis.get_instructions(code)) if by_user else ():
        iterates = op.argval == "settings" and following.opname == "GET_ITER"
        is_dynamic = op.opcode in dis.hasname and op.argval in _READS_ANY_KEY
        if iterates or is_dynamic or op.opname == "IMPORT_NAME":
            yield "*"


def _is_followed(module: str) -> bool:
    return is_users(module) or module.startswith(_OUR_LEARNERS)


def _reachable_words(settings: type[Settings], *roots: Any) -> set[str]:
    words: set[str] = set()
    waiting, seen = [settings, *roots], {}
    while waiting and "*" not in words:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, ModuleType):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            waiting += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
            if _is_followed(module := str(thing.__globals__.get("__name__"))):
                words |= (own := set(_words(thing.__code__, is_users(module))))
                waiting += [inspect.getattr_static(settings, word, None) for word in own]
                waiting += _named(thing.__globals__, own, set())
        elif isinstance(thing, type):  # our settings' own checks name keys, but do not use them
            for base in thing.__mro__:
                ours = issubclass(base, Settings) and not is_users(base.__module__)
                waiting += vars(base).values() if _is_followed(base.__module__) and not ours else ()
        else:
            waiting += gc.get_referents(thing)
    return words


def _named(scope: dict[str, Any], words: set[str], entered: set[int]) -> Iterator[Any]:
    """The values that these words name in a module, and in the modules that they lead to."""
    for value in [scope[word] for word in words if word in scope]:
        yield value
        if isinstance(value, ModuleType) and id(value) not in entered:
            entered.add(id(value))
            yield from _named(vars(value), words, entered)


def unread_keys(settings: Settings, *code: Any) -> list[str]:
    """The keys of our groups that differ from their defaults, and that `code` cannot read."""
    kind = type(settings)
    exempt = {key for group in AGENT_GROUPS for key in group.model_fields}
    for base in kind.__mro__:
        exempt.update(inspect.get_annotations(base) if is_users(base.__module__) else ())
    fields = {key: field for key, field in kind.model_fields.items() if key not in exempt}
    changed = [key for key, field in fields.items() if getattr(settings, key) != field.default]
    words = _reachable_words(kind, *code) if changed else set()
    return [] if "*" in words else [key for key in changed if key not in words]
