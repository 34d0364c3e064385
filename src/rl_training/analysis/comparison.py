"""Which group is better: the tables of a report."""

import itertools
import math
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rl_training.analysis import statistics
from rl_training.analysis.results import TRAINING, Result, differing, shown
from rl_training.config.constraints import excesses

OVERALL = "all environments, scaled"
_MOST_PAIRED = 8  # groups. With more, each is compared with the best alone


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Score(NamedTuple):
    group: str
    env: str
    runs: int
    iqm: statistics.Estimate
    mean: float


class Duel(NamedTuple):
    better: str
    worse: str
    probability: statistics.Estimate
    verdict: str


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _with_interval(found: statistics.Estimate) -> str:
    interval = "" if math.isnan(found.low) else f" ({number(found.low)} to {number(found.high)})"
    return number(found.value) + interval


class Comparison:
    """A run's score is its last evaluation: its best one would reward luck."""

    def __init__(self, results: list[Result], notes: list[str]) -> None:
        self.runs: dict[str, dict[str, list[Result]]] = defaultdict(dict)  # by environment, group
        for result in results:
            self.runs[result.env].setdefault(result.group, []).append(result)
        self.groups = list(dict.fromkeys(result.group for result in results))
        self._finals = {
            (group, env): np.array([run.returns[-1] for run in runs])
            for env, groups in self.runs.items()
            for group, runs in groups.items()
        }
        self.scores = [self._score(*key, [finals]) for key, finals in self._finals.items()]
        if len(self.runs) > 1:
            self.scores += self._overall()
        self.notes = [*self._caveats(results), *notes]

    def _score(self, group: str, env: str, scores: list[np.ndarray]) -> Score:
        iqm = statistics.estimate(statistics.interquartile_mean, scores)
        pooled = np.concatenate(scores)
        return Score(group, env, len(pooled), iqm, float(pooled.mean()))

    def _overall(self) -> list[Score]:
        """On each environment, 0 is the lowest return of any run at any time, and 1 the highest."""
        scaled, spreads = defaultdict(list), []
        for env, groups in self.runs.items():
            seen = np.concatenate([run.returns for runs in groups.values() for run in runs])
            spreads.append(spread := np.ptp(seen))
            for group in groups:
                scaled[group].append((self._finals[group, env] - seen.min()) / (spread or 1))
        if not any(spreads):  # each environment gave one return throughout, so none has a scale
            return []
        complete = [group for group in self.groups if len(scaled[group]) == len(self.runs)]
        return [self._score(group, OVERALL, scaled[group]) for group in complete]

    @cached_property
    def duels(self) -> list[Duel]:
        pairs = list(itertools.combinations(self.groups, 2))
        if len(self.groups) > _MOST_PAIRED:
            last = [score for score in self.scores if score.env == self.scores[-1].env]
            best = max(last, key=lambda score: score.iqm.value).group
            pairs = [pair for pair in pairs if best in pair]
        duels = []
        for pair in pairs:
            shared = [env for env, groups in self.runs.items() if set(pair) <= groups.keys()]
            if not shared:
                continue
            scores = [[self._finals[group, env] for env in shared] for group in pair]
            if statistics.probability_of_improvement(*scores) < 0.5:
                pair, scores = pair[::-1], scores[::-1]
            found = statistics.estimate(statistics.probability_of_improvement, *scores)
            if min(len(runs) for group in scores for runs in group) < statistics.ENOUGH_RUNS:
                verdict = "too few seeds to tell"
            else:
                verdict = "A is better" if found.low > 0.5 else "no clear difference"
            duels.append(Duel(*pair, found, verdict))
        return sorted(duels, key=lambda duel: -duel.probability.value)

    def _caveats(self, results: list[Result]) -> list[str]:
        notes, fewest = [], min(map(len, self._finals.values()))
        if fewest < statistics.ENOUGH_RUNS:
            notes.append(
                f"There are too few seeds to tell: a group has {fewest}, and intervals need at "
                f"least {statistics.ENOUGH_RUNS} to be trusted. Add some with --seeds."
            )
        if unfinished := sum(not result.finished for result in results):
            notes.append(f"{unfinished} of the runs are unfinished, and count as far as they got.")
        if over := sum(bool(excesses(result.limits, result.last_line)) for result in results):
            notes.append(
                f"{over} of the runs did not keep their limits in their last evaluation. Their "
                "returns count all the same."
            )
        if any(result.return_name == TRAINING for result in results):
            notes.append("Runs without evaluations are scored by their training episodes.")
        for env, groups in self.runs.items():
            if len({runs[0].settings.get("total_timesteps") for runs in groups.values()}) > 1:
                notes.append(f"On {env}, the groups were given different numbers of steps.")
        return notes

    def score_table(self) -> Table:
        order = list(dict.fromkeys(score.env for score in self.scores))
        ranked = sorted(self.scores, key=lambda score: (order.index(score.env), -score.iqm.value))
        rows = [
            [s.env, s.group, str(s.runs), _with_interval(s.iqm), number(s.mean)] for s in ranked
        ]
        return Table(
            "Final scores", ["Environment", "Group", "Runs", "IQM (95% interval)", "Mean"], rows
        )

    def duel_table(self) -> Table:
        rows = [[d.better, d.worse, _with_interval(d.probability), d.verdict] for d in self.duels]
        header = ["A", "B", "P(A beats B) (95% interval)", "Verdict"]
        return Table("Probability of improvement", header, rows)

    def setting_tables(self) -> list[Table]:
        tables = []
        for env, groups in self.runs.items():
            settings = [runs[0].settings for runs in groups.values()]
            rows = [[key, *(shown(each, key) for each in settings)] for key in differing(settings)]
            tables += [Table(env, ["Setting", *groups], rows)] if rows else []
        return tables

    def numbers(self) -> list[list[object]]:
        """Every figure at full precision, one to a row, under a header."""
        rows: list[list[object]] = [
            ["statistic", "environment", "group", "versus", "seed", "value", "low", "high"]
        ]
        for score in self.scores:
            rows.append(["iqm", score.env, score.group, "", "", *score.iqm])
            rows.append(["mean", score.env, score.group, "", "", score.mean, "", ""])
        for duel in self.duels:
            rows.append(["probability_of_improvement", "", *duel[:2], "", *duel.probability])
        for env, groups in self.runs.items():
            for run in itertools.chain(*groups.values()):
                rows.append(["final", env, run.group, "", run.seed, float(run.returns[-1]), "", ""])
                for name in run.measures:
                    value = float(run.series(name)[2, -1])
                    rows.append([f"final {name}", env, run.group, "", run.seed, value, "", ""])
                for policy, metrics in run.baselines.items():
                    rows += [
                        [f"baseline {k}", env, policy, "", run.seed, x, "", ""]
                        for k, x in metrics.items()
                    ]
        return rows
