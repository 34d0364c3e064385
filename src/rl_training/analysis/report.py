"""A comparison as one HTML file that needs no network."""

import contextlib
from collections.abc import Iterator
from html import escape
from typing import Any

from plotly.offline import get_plotlyjs

from rl_training.analysis import charts
from rl_training.analysis.comparison import Comparison, Table
from rl_training.analysis.episodes import episode_figure, limit_table
from rl_training.analysis.results import DIAGNOSTICS, Result
from rl_training.envs.traces import PLOTTED_COLUMNS, PLOTTED_STEPS
from rl_training.errors import InputError, TrainingError

_EPISODE_STEPS = 1_000
_MOST_EPISODES = 12

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 1180px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d8dee4 }
p { color: #57606a }
.note { background: #fff8c5; color: inherit; padding: .5em 1em; border-radius: 6px }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)) }
.grid > *, .table { min-width: 0; overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { text-align: left; padding: .25em 1.6em .25em 0; border-bottom: 1px solid #eaeef2 }
"""
_DRAW = """
for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.dataset.figure);
  Plotly.newPlot(chart, figure.data, figure.layout, {responsive: true, displayModeBar: false});
}
"""


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
    return f'<h3>{escape(table.title)}</h3><div class="table"><table>{rows}</table></div>'


def _grid(figures: list[Any]) -> str:
    texts = [escape(figure.to_json()) for figure in figures if figure is not None]
    charts = "".join(f'<div class="chart" data-figure="{text}"></div>' for text in texts)
    return f'<div class="grid">{charts}</div>'


def _title(result: Result) -> str:
    return f"{result.group} on {result.env}, seed {result.seed}"


def _episodes(results: list[Result]) -> Iterator[str | list[Any]]:
    if not (results := [run for run in results if run.folder.episode.exists()]):
        return
    yield (
        "<h2>Episodes</h2><p>The first evaluation episode of the best checkpoint, or of the last "
        "evaluation if there is none, beside each baseline on the same seed. Up to "
        f"{PLOTTED_STEPS:,} steps and the first {PLOTTED_COLUMNS} readings, commands and "
        "measures are shown.</p>"
    )
    for run in results[:_MOST_EPISODES]:
        try:
            if episode := run.folder.read_episode():
                yield [
                    episode_figure(_title(run), run, episode, run.folder.read_baseline_episodes())
                ]
        except InputError as error:
            yield f"<p>{escape(str(error))}</p>"


def _distributions(result: Result) -> str:
    """The run's return distributions along one greedy episode."""
    from rl_training.envs.factory import require_single
    from rl_training.export.playing import action_names, best_of, play

    title = _title(result)
    try:
        with contextlib.closing(best_of(result.folder.path)) as run:
            if run.environments.own.substitution(training=False):
                raise InputError("It was scored on an environment that only its script can make.")
            env = require_single(run.environments.for_evaluation())
            moments = list(play(run, env, seed=0, max_steps=_EPISODE_STEPS))
            return _grid([charts.distributions(title, moments, action_names(run, env))])
    except (InputError, TrainingError) as error:
        return f"<p>{escape(f'{title} could not be played. {error}')}</p>"


def sections(comparison: Comparison) -> Iterator[str | list[Any]]:
    """HTML, and rows of figures."""
    order = comparison.groups
    yield from (f'<p class="note">{escape(note)}</p>' for note in comparison.notes)

    yield "<h2>Learning curves</h2><p>Means over seeds, with 95% bootstrap intervals.</p>"
    for env, groups in comparison.runs.items():
        yield [
            charts.curves(f"{env}: return over steps", groups, order),
            charts.curves(f"{env}: return over time", groups, order, axis=charts.SECONDS),
        ]
        names = dict.fromkeys(x for runs in groups.values() for run in runs for x in run.measures)
        if names:
            yield [charts.curves(f"{env}: {name}", groups, order, name) for name in names]

    yield (
        "<h2>Which is better?</h2><p>A run's score is its last evaluation. The interquartile mean "
        "(IQM) leaves out the lowest and the highest quarter of the runs. Intervals come from a "
        "stratified bootstrap (Agarwal et al., 2021). On the scale for all environments, 0 is the "
        "lowest return that any run had at any time, and 1 is the highest.</p>"
    )
    envs = dict.fromkeys(score.env for score in comparison.scores)
    by_env = {env: [score for score in comparison.scores if score.env == env] for env in envs}
    yield [charts.intervals(f"IQM: {env}", by_env[env], order) for env in envs]
    yield from (_table(t) for t in (comparison.score_table(), comparison.duel_table()) if t.rows)

    if (limits := limit_table(comparison)).rows:
        yield "<h2>Limits</h2>" + _table(limits)
    firsts = [runs[0] for groups in comparison.runs.values() for runs in groups.values()]
    yield from _episodes(firsts)

    if tables := comparison.setting_tables():
        yield "<h2>Settings that differ</h2>" + "".join(map(_table, tables))

    yield "<h2>Inside the runs</h2>"
    for env, groups in comparison.runs.items():
        yield f"<h3>{escape(env)}</h3>"
        yield [charts.curves(title, groups, order, name) for name, title in DIAGNOSTICS.items()]

    keys = {"algo_kwargs.n_atom", "algo_kwargs.n_quantiles"}
    playable = [run for run in firsts if keys & run.settings.keys() and run.folder.latest.exists()]
    if playable:
        yield (
            "<h2>Return distributions</h2><p>What the best checkpoint expects of each action along "
            f"a greedy episode, up to {_EPISODE_STEPS:,} steps and {_MOST_EPISODES} groups.</p>"
        )
        yield from map(_distributions, playable[:_MOST_EPISODES])


def render(parts: list[str | list[Any]], title: str) -> str:
    body = "".join(part if isinstance(part, str) else _grid(part) for part in parts)
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"</head><body><h1>{escape(title)}</h1>{body}"
        f"<script>{get_plotlyjs()}</script><script>{_DRAW}</script></body></html>\n"
    )
