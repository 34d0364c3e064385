"""The names that people give to a log's columns."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from rl_training.config.dataset import ROLE_KEYS, DatasetSettings

_NUMBER = r"(_?\d+)?"
_ID = r"(_?(id|idx|index|name|no|nr|num|number))?"
_OBS = r"(obs|observations?)"

# For each role, the patterns of `bare` names. A later one counts only if no earlier one is found.
USUAL = {
    "obs": [_OBS + _NUMBER, r"states?" + _NUMBER],
    "actions": [r"actions?" + _NUMBER, r"acts?" + _NUMBER],
    "reward": [r"rewards?", r"rews?"],
    "next_obs": [
        rf"(next_?|new_){name}{_NUMBER}|{name}{_NUMBER}_next{_NUMBER}" for name in (_OBS, "states?")
    ],
    "terminated": [r"(is_)?(terminated|terminals?|terminations?|term)"],
    "truncated": [
        r"(is_|time_?limit_|info_time_?limit_)?(truncated|truncations?|trunc|time_?outs?)"
    ],
    "done": [
        r"(is_|episode_|ep_)?(dones?|last|ends?|ended|finished|over)|end_of_episode|game_over"
    ],
    "continues": [r"not_?dones?|non_?terminals?"],
    "first": [r"(is_|episode_|ep_)?(first|starts?|resets?)|(is_)?new_episode"],
    "episode": [r"(episodes?|eps?|traj|trajectory|rollout|trial|run|batch|session|game)" + _ID],
    "machine": [
        r"(env|environment|worker|agent|seed|machine|device|unit|asset|plant|site|line|room|zone"
        r"|building|robot|vehicle|tank|reactor|station|patient|subject|user|serial)" + _ID + "|id"
    ],
    "time": [
        r"((sim|simulation|elapsed|unix|epoch|utc|local|wall|log|sample)_?)?"
        r"(time|time_?stamp|date_?time)(_(s|sec|secs|seconds|ms|us|ns|min|h|utc|local))?"
    ],
    "step": [
        r"((episode|ep|global|total|env|time)_?)?steps?(_in_episode|_count)?" + _ID + "|t|ts|k"
        r"|tick|frame|iter|iteration|sample|elapsed|seconds|secs?|zeit|temps|tiempo"
        r"|(t|elapsed)_(s|sec|ms|min|h)|id|record|seq|sequence"
    ],
    "index": [r"index|unnamed_0"],
    "calendar": [r"(year|month|week|day|weekday|hour|minute|second|shift|quarter)s?(_of_\w+)?|dow"],
    "quality": [r"(\w+_)?quality"],
}
_PATTERNS = {role: list(map(re.compile, patterns)) for role, patterns in USUAL.items()}
_UNIT = re.compile(r"\s*[(\[][^\d)\]][^)\]]*[)\]]$")


def spelled(name: str) -> str:
    """Letter case, and the marks between words, make no difference."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("-", " ").split())


@functools.lru_cache(maxsize=2**16)
def bare(name: str) -> str:
    """`Time (s)` is `time`, `obs[0]` is `obs_0` and `EpisodeId` is `episode_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _UNIT.sub("", unicodedata.normalize("NFKC", name)))
    return "_".join(re.findall(r"[^\W_]+", words.casefold()))


def has_role(name: str, role: str) -> bool:
    return any(pattern.fullmatch(bare(name)) for pattern in _PATTERNS[role])


def usual(names: Iterable[str], role: str) -> list[str]:
    """Those of `names` that say this role."""
    names = list(names)
    found = ([x for x in names if pattern.fullmatch(bare(x))] for pattern in _PATTERNS[role])
    return next(filter(None, found), [])


def listed(given: object) -> list[str]:
    """The columns that the value of a key names."""
    if isinstance(given, dict):
        return [name for names in given.values() for name in names]
    return [given] if isinstance(given, str) else given if isinstance(given, list) else []


class Expected:
    """Says how much a row looks like the header that these settings need."""

    def __init__(self, settings: DatasetSettings) -> None:
        given = {key: listed(getattr(settings, key)) for key in ROLE_KEYS}
        self._named = {bare(name) for names in given.values() for name in names}
        self._roles = [key for key in ("obs", "actions", "reward") if not given[key]]

    def __call__(self, cells: list[str]) -> int:
        words = [cell for cell in cells if cell[:1].isalpha() or self._named]
        found = len(self._named.intersection(map(bare, words)) - {""})
        return found + sum(bool(usual(words, role)) for role in self._roles)
