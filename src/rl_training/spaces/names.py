"""The user's names for the numbers of an observation and of an action."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from rl_training.spaces.mixed_actions import ActionParts
from rl_training.spaces.nesting import Place, entry_names, parts_of

Names = dict[str, list[str]]  # under `obs`, or `obs.<key>` for each part, and under `actions`

_log = logging.getLogger(__name__)


def names_key(array: str, place: Place = ()) -> str:
    return ".".join(map(str, (array, *place)))


def _given(metadata: Mapping[str, Any], key: str, space: Space) -> list[str]:
    """Others are left out. They may be of a space beneath a wrapper, or name its choices."""
    names = metadata.get(key)
    size = sum(math.prod(part.shape or ()) for part in parts_of(space).values())
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if names and is_text and len(names) == len(set(names)) == size:
        return list(names)
    if names is not None:
        _log.info("metadata[%r] is not used, because it is not %d different names.", key, size)
    return []


def declared_names(metadata: Mapping[str, Any], observations: Space, actions: Space) -> Names:
    """From an environment's `observation_names` and `action_names`, or its actions' keys."""
    names: Names = {}
    if left := _given(metadata, "observation_names", observations):
        for place, part in parts_of(observations).items():
            size = math.prod(part.shape or ())
            names[names_key("obs", place)], left = left[:size], left[size:]
    if given := _given(metadata, "action_names", actions):
        names["actions"] = given
    elif isinstance(actions, spaces.Dict):
        sizes = ((at, math.prod(part.shape or ())) for at, part in parts_of(actions).items())
        names["actions"] = [name for at, size in sizes for name in entry_names(at, size, "action")]
    return names


def reading_names(names: Names, place: Place, size: int) -> list[str]:
    """For one part of an observation."""
    known = names.get(names_key("obs", place), [])
    return known if len(known) == size else entry_names(place, size, "obs")


def command_names(names: Names, parts: ActionParts) -> list[str]:
    known = names.get("actions", [])
    return known if len(known) == parts.size else parts.names()


def misplaced(theirs: Names, ours: Names) -> str | None:
    """The key in `theirs` of a name that both have, but in different places."""

    def places(named: Names) -> dict[tuple[bool, str], tuple[str, int]]:
        return {
            (key == "actions", name.casefold()): (key, at)
            for key, names in named.items()
            for at, name in enumerate(names)
        }

    there, here = places(theirs), places(ours)
    return next((place[0] for name, place in there.items() if here.get(name, place) != place), None)
