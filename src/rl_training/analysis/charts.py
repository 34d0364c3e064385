"""The charts of a report, as Plotly figures."""

import html
import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from rl_training.analysis.comparison import Score
from rl_training.analysis.results import EVALUATION, Result
from rl_training.analysis.statistics import mean_with_band

if TYPE_CHECKING:
    from rl_training.export.playing import Moment

STEPS, SECONDS = range(2)  # rows of `Result.series`
Groups = dict[str, list[Result]]

_PALETTE = "0,114,178 213,94,0 0,158,115 204,121,167 230,159,0 86,180,233 60,60,60".split()  # noqa: SIM905
_DASHES = ("solid", "dash", "dot")
_POINTS = 200
LIMIT_LINE = {"color": "rgb(200,30,30)", "width": 1.5, "dash": "dash"}


def plain_text(name: str) -> str:
    """Plotly reads tags and templates in its labels."""
    return html.escape(name, quote=False).replace("%", "&#37;")


def styled(figure: Any, title: str, height: int = 340) -> Any:
    return figure.update_yaxes(ticklabelstandoff=6).update_layout(
        title={"text": plain_text(title), "x": 0.02, "font": {"size": 15}},
        template="plotly_white",
        height=height,
        margin={"l": 60, "r": 20, "t": 50, "b": 50},
        font={"family": "system-ui, sans-serif", "size": 12},
    )


def _on_grid(runs: list[Result], name: str | None, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Each run's curve at common points. A finished run keeps its last return to the end."""
    series = [(run, run.series(name or run.return_name)) for run in runs]
    series = [(run, values) for run, values in series if values.size]
    if not series:
        return np.zeros(0), np.zeros((0, 0))
    grid = np.unique(np.concatenate([values[axis] for _, values in series]))
    if axis == SECONDS or len(grid) > _POINTS:
        grid = np.unique(np.linspace(grid[0], grid[-1], _POINTS))
    curves = [
        np.interp(grid, s[axis], s[2], right=s[2, -1] if run.finished and not name else np.nan)
        for run, s in series
    ]
    return grid, np.array(curves)


def _add_baselines(figure: Any, groups: Groups, name: str) -> None:
    """A level line for each fixed policy, at its mean over the runs that have scored it."""
    scores = defaultdict(list)
    for run in itertools.chain(*groups.values()):
        for policy, metrics in run.baselines.items():
            if name in metrics and figure.data:
                scores[policy].append(metrics[name])
    for rank, (policy, values) in enumerate(scores.items()):
        x, y = [0, max(max(trace.x) for trace in figure.data)], [float(np.mean(values))] * 2
        line = {"color": "rgb(90,90,90)", "width": 1.5, "dash": ("dashdot", "dot")[rank % 2]}
        figure.add_scatter(
            x=x, y=y, mode="lines", name=plain_text(policy), line=line, showlegend=True
        )


def _add_limits(figure: Any, groups: Groups, name: str) -> None:
    kind, _, measure = name.partition("_")
    bounds = {runs[0].limits[measure] for runs in groups.values() if measure in runs[0].limits}
    for bound in sorted(bounds) if figure.data and kind in ("eval", "episode") else ():
        ends = {"x": [0, max(max(trace.x) for trace in figure.data)], "y": [bound] * 2}
        figure.add_scatter(**ends, mode="lines", name=f"limit {bound:g}", line=LIMIT_LINE)


def curves(
    title: str, groups: Groups, order: list[str], name: str | None = None, axis: int = STEPS
) -> Any:
    """Each group's mean of a metric, or of its returns, in a band. None if no run has it."""
    figure, lowest, highest = go.Figure(), np.inf, -np.inf
    for group, runs in groups.items():
        grid, values = _on_grid(runs, name, axis)
        if not len(grid):
            continue
        mean, low, high = mean_with_band(values)
        lowest, highest = min(lowest, np.nanmin(low)), max(highest, np.nanmax(high))
        rank = order.index(group)
        colour, dash = _PALETTE[rank % len(_PALETTE)], _DASHES[rank // len(_PALETTE) % len(_DASHES)]
        outline = {"x": np.concatenate([grid, grid[::-1]]), "y": np.concatenate([high, low[::-1]])}
        fill = {"mode": "none", "fill": "toself", "fillcolor": f"rgba({colour},0.14)"}
        unlisted = {"showlegend": False, "legendgroup": str(rank)}
        figure.add_scatter(**outline, **fill, hoverinfo="skip", **unlisted)
        mode = "lines" if len(grid) > 1 else "markers"
        line = {"color": f"rgb({colour})", "width": 2, "dash": dash}
        entry = {"name": plain_text(group), "showlegend": True, "legendgroup": str(rank)}
        figure.add_scatter(x=grid, y=mean, mode=mode, line=line, **entry)
    _add_baselines(figure, groups, name or EVALUATION)
    _add_limits(figure, groups, name or EVALUATION)
    offline = any(runs[0].settings.get("offline_updates") for runs in groups.values())
    steps = "offline updates, then environment steps" if offline else "environment steps"
    figure.update_xaxes(title=steps if axis == STEPS else "seconds")
    if (name or "").endswith("loss") and 0 < 100 * lowest < highest:
        figure.update_yaxes(type="log", dtick=1)
    legend = {"orientation": "h", "y": -0.22, "yanchor": "top"}
    figure.update_layout(hovermode="x unified", legend=legend)
    return styled(figure, title, 360) if figure.data else None


def intervals(title: str, scores: list[Score], order: list[str]) -> Any:
    figure = go.Figure()
    for score in sorted(scores, key=lambda score: score.iqm.value):
        value, low, high = score.iqm
        colour = f"rgb({_PALETTE[order.index(score.group) % len(_PALETTE)]})"
        errors = {"array": [high - value], "arrayminus": [value - low], "thickness": 2.5}
        style = {"marker": {"color": colour, "size": 11}, "hoverinfo": "x", "showlegend": False}
        figure.add_scatter(x=[value], y=[plain_text(score.group)], error_x=errors, **style)
    figure.update_yaxes(type="category", automargin=True)
    return styled(figure, title, 110 + 30 * len(scores))


def distributions(title: str, moments: list["Moment"], names: list[str]) -> Any:
    """A panel for each action: returns against steps, darker where they are more likely."""
    from rl_training.export.playing import bin_centres, histograms

    moments, names = moments[:: -(-len(moments) // _POINTS)], names[:18]
    centres, columns = bin_centres(moments), min(len(names), 3)
    masses = np.array([histograms(moment, centres) for moment in moments], np.float32)
    rows, steps = -(-len(names) // columns), [moment.step for moment in moments]
    titles = list(map(plain_text, names))
    layout = {"shared_yaxes": "all", "subplot_titles": titles, "horizontal_spacing": 0.02}
    figure = make_subplots(rows, columns, **layout)
    for index in range(len(names)):
        place = {"row": index // columns + 1, "col": index % columns + 1}
        hover = "step %{x}, return %{y:.3g}: %{z:.3f}<extra></extra>"
        points = {"x": steps, "y": centres, "z": masses[:, index].T}
        figure.add_heatmap(**points, coloraxis="coloraxis", hovertemplate=hover, **place)
    darkest = float(np.median(masses.max(axis=2)))
    bar = {"title": "probability", "thickness": 12}
    scale = {"colorscale": "Blues", "cmin": 0, "cmax": darkest, "colorbar": bar}
    figure.update_layout(coloraxis=scale).update_annotations(font_size=12)
    figure.update_yaxes(title="return", col=1).update_xaxes(title="step", row=rows)
    return styled(figure, title, 120 + 200 * rows).update_layout(margin_t=70)
