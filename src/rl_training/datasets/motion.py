"""What the readings themselves say of which rows follow each other."""

import numpy as np

from rl_training.datasets.clocks import combined, grouped
from rl_training.datasets.dataset import DatasetError

_MOST_FEATURES, _MOST_ROWS, _MOST_MACHINES = 32, 20_000, 64


def typical(ratios: np.ndarray) -> float:
    """Features that repeat exactly, as a schedule does, say nothing."""
    moving = ratios[ratios > 1e-4]
    return float(np.exp(np.log(moving).mean())) if len(moving) else 1.0


class Motion:
    """How far the observations move between rows. One machine's move less than a mix of several."""

    def __init__(self, features: list[np.ndarray]) -> None:
        self._features = [x for part in features for x in np.atleast_2d(part.T)][:_MOST_FEATURES]

    def _ratios(self, pairs: tuple[np.ndarray, ...], others: tuple[np.ndarray, ...]) -> np.ndarray:
        ratios = []
        for values in self._features:
            moves = [np.abs(values[a] - values[b].astype(float)) for a, b in (pairs, others)]
            mine, theirs = (x[np.isfinite(x)] for x in moves)
            if len(mine) and theirs.any():
                ratios.append(mine.mean() / theirs.mean())
        return np.array(ratios)

    def within(self, codes: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each feature, its moves among rows of one label, over those between neighbours."""
        rows = rows[:_MOST_ROWS]
        parted = combined(groups, codes)
        mine, theirs = grouped(parted, rows), grouped(groups, rows)
        return self._ratios(_pairs(mine, parted, 1), _pairs(theirs, groups, 1))

    def prefers(self, rows: np.ndarray, others: np.ndarray, places: np.ndarray) -> bool:
        """Whether one order of the rows is clearly smoother than another after these places."""
        ratios = self._ratios(*((x[places], x[places + 1]) for x in (rows, others)))
        return len(ratios) > 0 and ratios.min() < 0.7 and ratios.max() < 1.5

    def leaps_after(self, rows: np.ndarray, marked: np.ndarray) -> bool:
        """Whether some feature moves far more after the marked rows than after the others."""
        pairs, others = ((rows[:-1][x], rows[1:][x]) for x in (marked, ~marked))
        return bool(self._ratios(pairs, others).max(initial=0) > 5)

    def period(self, groups: np.ndarray, rows: np.ndarray) -> int | None:
        """How many machines take turns, if only rows that many apart are like each other."""
        rows = rows[: _MOST_ROWS // 10]
        neighbours, ratios = _pairs(rows, groups, 1), {}
        restless = Motion([x for x in self._features if not _is_wave(x[rows].astype(float))])
        for lag in range(2, min(_MOST_MACHINES + 1, len(rows) // 10)):
            if len((pairs := _pairs(rows, groups, lag))[0]) >= 30:
                ratios[lag] = restless._ratios(pairs, neighbours)
        count = next((lag for lag, found in ratios.items() if typical(found) < 0.4), None)
        # A daily cycle comes back too, but on the way it goes far from where it was.
        between = [found.max(initial=0) for lag, found in ratios.items() if count and lag < count]
        return count if max(between, default=1) < 1.6 else None

    def is_smooth(self, groups: np.ndarray, rows: np.ndarray, lag: int) -> bool:
        """Whether neighbours are clearly closer than rows that are `lag` apart."""
        rows = rows[:_MOST_ROWS]
        ratios = self._ratios(_pairs(rows, groups, 1), _pairs(rows, groups, lag))
        return len(ratios) > 0 and ratios.min() < 0.85 and ratios.max() < 1.5


def _is_wave(values: np.ndarray) -> bool:
    """Whether it repeats exactly, or follows from its last two values, as a test signal does."""
    values = values[np.isfinite(values)]
    if len(values) < 10 or any(
        (values[lag:] == values[:-lag]).all() for lag in range(1, min(len(values) // 2, 200))
    ):
        return True
    if len(np.unique((np.diff(values) / np.ptp(values)).round(2))) <= 4:  # a sawtooth
        return True
    past = np.column_stack([values[:-2], values[1:-1], np.ones(len(values) - 2)])
    errors = values[2:] - past @ np.linalg.lstsq(past, values[2:], rcond=None)[0]
    least_move = min(np.abs(values[lag:] - values[:-lag]).mean() for lag in range(1, 9))
    return bool(np.abs(errors).mean() < 0.3 * least_move)


def _pairs(rows: np.ndarray, groups: np.ndarray, lag: int) -> tuple[np.ndarray, ...]:
    same = groups[rows[lag:]] == groups[rows[:-lag]]
    return rows[:-lag][same], rows[lag:][same]


def require_one_machine(motion: Motion, episodes: np.ndarray, rows: np.ndarray) -> None:
    if count := motion.period(episodes, rows):
        raise DatasetError(
            f"each row is much more like the one {count} rows later than like the next, as if "
            f"{count} machines or environments took turns. Give each row its next_obs, or give a "
            "table a column that names the machine, or one that counts the steps of a single one."
        )
