"""The parts of Dict and Tuple spaces, and of their values."""

import reprlib
from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from rl_training.errors import InputError

Place = tuple[str | int, ...]  # the keys that lead to a part


def nested(parts: dict[Place, Any], mapping: Callable = dict, sequence: Callable = tuple) -> Any:
    """The whole that has these parts."""
    if () in parts:
        return parts[()]
    inner = {
        key: nested({at[1:]: x for at, x in parts.items() if at[0] == key}, mapping, sequence)
        for key in dict.fromkeys(place[0] for place in parts)
    }
    return sequence(inner.values()) if list(inner) == list(range(len(inner))) else mapping(inner)


def parts_of(whole: Any, place: Place = ()) -> dict[Place, Any]:
    """The reverse of `nested`, for a value or a space."""
    if not isinstance(whole, dict | tuple | spaces.Dict | spaces.Tuple):
        return {place: whole}
    items = whole.items() if isinstance(whole, dict | spaces.Dict) else enumerate(whole)
    return {at: x for key, part in items for at, x in parts_of(part, (*place, key)).items()}


def part_at(whole: Any, place: Place, what: str) -> tuple[Any, str]:
    """One part of a value that a caller gave, and its name for messages."""
    for key in place:
        try:
            whole, what = whole[key], f"{what}[{key!r}]"
        except (LookupError, TypeError):
            raise InputError(f"{what} has no part {key!r}: {reprlib.repr(whole)}.") from None
    return whole, what


def space_with(parts: dict[Place, spaces.Space]) -> spaces.Space:
    """The space that has these parts, in this order."""
    return nested(parts, lambda named: spaces.Dict(list(named.items())), spaces.Tuple)


def entry_names(place: Place, size: int, whole: str) -> list[str]:
    """A name for each number of a part. `whole` names a space that has no keys of its own."""
    name = ".".join(map(str, place if place and isinstance(place[0], str) else (whole, *place)))
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]
