"""The keys of `info` that replay keeps, read into rows of numbers."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_training.errors import InputError
from rl_training.spaces.values import as_numbers, require_finite


class InfoField(NamedTuple):
    key: str
    columns: slice  # of a row
    setting: str = "info_fields"  # that asks for it


class InfoFields:
    """Every step must give every key. Reading a missing one as 0 would hide a misspelling."""

    def __init__(self, fields: list[InfoField], width: int) -> None:
        self._fields, self.width = fields, width

    def _missing(self, field: InfoField, info: Any) -> InputError:
        key = field.key
        if isinstance(info, Mapping):
            found = f"its keys are {reprlib.repr([name for name in info if name != key])}"
        else:
            found = "no info was passed" if info is None else f"it is {reprlib.repr(info)}"
        return InputError(
            f"{field.setting} has {key!r}, so every step's info must give it, even where it is 0. "
            f"One does not: {found}."
        )

    def _numbers(self, field: InfoField, values: Any, rows: int) -> np.ndarray:
        (key, columns, setting), what = field, f"info[{field.key!r}]"
        numbers, size = require_finite(as_numbers(values, what), what), columns.stop - columns.start
        if numbers.size != rows * size:
            given = numbers.size // rows
            advice = f" Give its size, as in info_fields={{{key!r}: {given}}}."
            problem = f"{what} has {given} numbers for a step, but {setting} keeps {size}."
            raise InputError(problem + advice * (setting == "info_fields"))
        return numbers.reshape(rows, size)

    def read(self, info: Any, out: np.ndarray) -> None:
        """One step's `info`, into a row."""
        for field in self._fields:
            if not isinstance(info, Mapping) or info.get(field.key) is None:
                raise self._missing(field, info)
            out[field.columns] = self._numbers(field, info[field.key], 1)[0]

    def read_batch(self, info: Any, taken: np.ndarray, out: np.ndarray) -> None:
        """The `taken` rows of a vector environment's `info`, or of a column for each key.

        A row that was reset in the same step has its own values under `final_info`.
        """
        if not (self._fields and taken.any()):
            return
        if isinstance(info, list | tuple | np.ndarray) and len(info) == len(taken):
            for row in np.flatnonzero(taken).tolist():
                one = info[row]
                self.read(one.get("final_info", one) if isinstance(one, Mapping) else one, out[row])
            return
        if isinstance(info, Mapping) and "final_info" in info:
            ended = taken & info.get("_final_info", True)
            self.read_batch(info["final_info"], ended, out)
            taken = taken & ~ended
        for field in self._fields if taken.any() else ():
            key = field.key
            has_key = isinstance(info, Mapping) and key in info
            if not has_key or (taken & ~np.asarray(info.get(f"_{key}", True), bool)).any():
                raise self._missing(field, info)
            values = info[key] if isinstance(info[key], np.ndarray) else as_numbers(info[key], key)
            if values.shape[:1] != taken.shape:
                raise InputError(
                    f"info[{key!r}] has shape {values.shape}, but needs a row for each of "
                    f"{len(taken)} steps."
                )
            out[taken, field.columns] = self._numbers(field, values[taken], int(taken.sum()))
