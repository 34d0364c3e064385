"""What a report shows of limits, and of one episode of each group's policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from plotly.subplots import make_subplots

from rl_training.analysis.charts import LIMIT_LINE, plain_text, styled
from rl_training.analysis.comparison import Comparison, Table, number
from rl_training.analysis.results import Result
from rl_training.run.folder import Episode

_POLICY = {"color": "rgb(0,114,178)", "width": 2}
_BASELINES = ("rgb(213,94,0)", "rgb(0,158,115)", "rgb(204,121,167)", "rgb(90,90,90)")
_REMARKS = {"readings": "", "commands": " (command)", "outcomes": ""}
_REMARKS |= {"sum": " (sum so far)", "mean": " (mean so far)", "last": " (measure)"}


def _limit_rows(env: str, group: str, runs: list[Result]) -> Iterator[list[str]]:
    for name, bound in runs[0].limits.items():
        lasts = np.array([run.last(f"eval_{name}") for run in runs])
        over, episodes = (
            sum(x.last(key) for x in runs) for key in (f"episodes_over_{name}", "episodes")
        )
        kept = f"{sum(run.folder.best.exists() for run in runs)} of {len(runs)}"
        breaches = f"{over:,.0f} of {episodes:,.0f}" + f" ({over / max(episodes, 1):.0%})"
        yield [
            env,
            group,
            name,
            f"{bound:g}",
            number(lasts.mean()),
            number(lasts.max()),
            kept,
            breaches,
        ]


def limit_table(comparison: Comparison) -> Table:
    header = ["Environment", "Group", "Measure", "Limit", "Last evaluation", "Worst seed"]
    header += ["Runs with a checkpoint within all limits", "Training episodes over it"]
    groups = ((env, *group) for env, named in comparison.runs.items() for group in named.items())
    return Table("Measures and limits", header, [row for x in groups for row in _limit_rows(*x)])


def _so_far(values: list[float | None], how: str) -> np.ndarray:
    """A measure of the episode up to each step."""
    steps = np.array(values, float)
    if how == "last":
        return steps
    sums = np.nancumsum(steps)
    return sums / np.maximum(np.cumsum(~np.isnan(steps)), 1) if how == "mean" else sums


def episode_figure(
    title: str, result: Result, policy: Episode, baselines: dict[str, Episode]
) -> Any:
    """A panel for each reading, command and measure, over the steps."""
    panels = [(kind, name) for kind, columns in policy.items() for name in columns]
    hows = {name: result.settings.get(f"info_keys.{name}", "sum") for name in policy["measures"]}
    titles = [name + _REMARKS[hows[name] if kind == "measures" else kind] for kind, name in panels]
    height = 110 + 130 * len(panels)
    layout = {"subplot_titles": list(map(plain_text, titles)), "vertical_spacing": 36 / height}
    figure = make_subplots(len(panels), 1, shared_xaxes=True, **layout)
    players = [("policy", policy, _POLICY)]
    for rank, (name, episode) in enumerate(baselines.items()):
        players.append((name, episode, {"color": _BASELINES[rank % len(_BASELINES)], "width": 1.5}))
    for row, (kind, name) in enumerate(panels, 1):
        for rank, (player, episode, line) in enumerate(players):
            if (values := episode[kind].get(name)) is not None:
                y = _so_far(values, hows[name]).tolist() if kind == "measures" else values
                style = line | {"shape": "hv" if kind == "commands" else "linear"}
                entry = {"name": plain_text(player), "legendgroup": rank, "showlegend": row == 1}
                figure.add_scatter(y=y, mode="lines", line=style, row=row, col=1, **entry)
        if kind == "measures" and name in result.limits:
            ends = {"x": [0, len(policy[kind][name]) - 1], "y": [result.limits[name]] * 2}
            entry = {"name": "limit", "showlegend": name == next(iter(result.limits))}
            figure.add_scatter(**ends, mode="lines", line=LIMIT_LINE, row=row, col=1, **entry)
    figure.update_xaxes(title="step", row=len(panels)).update_annotations(font_size=12)
    return styled(figure, title, height).update_layout(margin_t=70, hovermode="x")
