"""A report's curves and intervals, drawn again with Matplotlib as files for a paper."""

import html
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rl_training.run.folder import folder_name

_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",
    "text.parse_math": False,
}
_DASHES = {"dash": "--", "dot": ":", "dashdot": "-."}


def _colour(text: str) -> tuple[float, ...]:
    red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", text))
    return red / 255, green / 255, blue / 255, *alpha


def _draw(axes: Axes, trace: Any) -> Any:
    """It returns what the legend shows, if anything."""
    if trace.fill:
        axes.fill(trace.x, trace.y, color=_colour(trace.fillcolor), linewidth=0)
    elif trace.error_x.array is not None:
        errors, colour = [trace.error_x.arrayminus, trace.error_x.array], trace.marker.color
        names = [html.unescape(name) for name in trace.y]
        axes.errorbar(trace.x, names, xerr=errors, fmt="o", color=_colour(colour))
    else:
        style = "o" if len(trace.x) == 1 else _DASHES.get(trace.line.dash, "-")
        return axes.plot(trace.x, trace.y, style, color=_colour(trace.line.color))[0]
    return None


def save_figures(charts: Iterable[Any], folder: Path, suffix: str) -> None:
    """Charts of several panels are left out."""
    drawn = [x for x in charts if x and x.data[0].type == "scatter" and not x.layout.annotations]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for number, chart in enumerate(drawn, 1):
            figure, layout = Figure(figsize=(4.8, 3.2), layout="constrained"), chart.layout
            axes, title = figure.subplots(), html.unescape(layout.title.text)
            lines = {line: trace.name for trace in chart.data if (line := _draw(axes, trace))}
            axes.set(title=title, xlabel=layout.xaxis.title.text)
            if layout.yaxis.type == "log":
                axes.set_yscale("log")
            if lines:
                axes.legend(lines, map(html.unescape, lines.values()), frameon=False)
            figure.savefig(folder / f"{number:02}-{folder_name(title)}{suffix}", dpi=300)
