"""What was taken from a dataset, in words, for `doctor` and for the start of a run."""

from typing import NamedTuple

import numpy as np

from rl_training.datasets.dataset import Dataset, counted

_MOST_SHOWN = 24  # names in a list


class Line(NamedTuple):
    topic: str
    text: str
    is_loss: bool = False

    @property
    def title(self) -> str:
        return self.topic.replace("_", " ").capitalize()


def _some(names: list[str]) -> str:
    shown, rest = [name or "(no name)" for name in names[:_MOST_SHOWN]], len(names) - _MOST_SHOWN
    return ", ".join(shown) + f" and {rest:,} more" * (rest > 0)


def summary(dataset: Dataset) -> list[Line]:
    account, steps = dataset.account, slice(None) if dataset.steps is None else dataset.steps
    terminated = dataset.terminated[steps]
    episodes = np.count_nonzero((terminated | dataset.truncated[steps])[:-1]) + 1
    taken = f"{counted(len(dataset), 'step')} in {counted(int(episodes), 'episode')}"
    taken += f", of which {terminated.sum():,} terminate"
    if account.rows is not None:
        taken += f", from {counted(account.rows, 'row')}"
    roles = "; ".join(f"{role} = {_some(names)}" for role, names in account.roles.items())
    gaps = f"{account.gaps:,}. The first is a gap {account.first_gap}. Each truncates its episode"
    lines = [
        Line("dataset", taken),
        Line("columns", roles),
        Line("columns_left_out", _some(account.unused)),
        Line("rows_left_out", "; ".join(account.left_out), bool(account.losses)),
        Line("gaps", gaps if account.gaps else "none", bool(account.gaps)),
        Line("reading", ". ".join(account.notes)),
    ]
    return [line for line in lines if line.text]
