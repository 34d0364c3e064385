"""What `report`, `record`, `dataset` and `export` do."""

import contextlib
import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rl_training.cli.terminal import say, show_table
from rl_training.errors import InputError, require_extra, warn
from rl_training.storage.atomic import write_text


@contextlib.contextmanager
def _writing(path: Path, *suffixes: str) -> Iterator[None]:
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path} must name a file that ends in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _cell(value: object) -> object:
    """A spreadsheet would take some names for formulas."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return "" if isinstance(value, float) and math.isnan(value) else value


def report(
    out: TextIO,
    folders: list[Path],
    output: Path,
    numbers: Path | None,
    figures: Path | None,
    figure_format: str | None,
) -> None:
    require_extra("report", "report", "plotly", *["matplotlib"] * (figures is not None))
    if figure_format is not None and figures is None:
        raise InputError("--figure-format needs --figures FOLDER.")
    if (suffix := "." + (figure_format or "pdf").lower()) not in (".pdf", ".svg", ".png"):
        raise InputError(f"--figure-format is pdf, svg or png, not {figure_format!r}.")

    from rl_training.analysis.comparison import Comparison
    from rl_training.analysis.report import render, sections
    from rl_training.analysis.results import load_results

    comparison = Comparison(*load_results(folders))
    if numbers is not None:
        with _writing(numbers, ".csv"):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(
                map(_cell, row) for row in comparison.numbers()
            )
            write_text(numbers, text.getvalue())
        print(f"csv_path={numbers.absolute()}", file=out)
    parts = list(sections(comparison))
    if figures is not None:
        from rl_training.analysis.figures import save_figures

        with _writing(figures / f"figure{suffix}", suffix):
            save_figures(
                [x for part in parts if isinstance(part, list) for x in part], figures, suffix
            )
        print(f"figures_path={figures.absolute()}", file=out)
    with _writing(output, ".html", ".htm"):
        names = [folder.resolve().name for folder in folders]
        write_text(output, render(parts, ", ".join(names) if len(names) < 4 else "Report"))
    for table in (comparison.score_table(), comparison.duel_table()):
        show_table(*table)
    for note in comparison.notes:
        say(note)
    print(f"report_path={output.absolute()}", file=out)


def record(
    out: TextIO, path: Path, output: Path, seed: int, max_steps: int | None, fps: float | None
) -> None:
    require_extra("record", "video", "imageio_ffmpeg", "PIL")

    from rl_training.export import video
    from rl_training.run.folder import best_checkpoint
    from rl_training.run.opening import open_run

    run = open_run(best_checkpoint(path), device="cpu")
    if substitution := run.own.substitution(run.config, training=False):
        warn(substitution)
    with _writing(output, *video.FORMATS):
        last = video.record(run, output, seed, max_steps, fps)
    metrics = {"episode_return": last.total_reward, "episode_length": last.step}
    print(f"video_path={output.absolute()}\nmetrics={json.dumps(metrics)}", file=out)


def dataset(
    out: TextIO,
    path: Path,
    output: Path,
    episodes: int | None,
    seed: int | None,
    policy: str | None,
) -> None:
    from rl_training.api import ManagedAlgorithm
    from rl_training.cli.commands import policy_named

    playing = None if policy is None else policy_named(policy)
    with ManagedAlgorithm.load(path) as model:
        written = model.save_dataset(output, num_episodes=episodes, seed=seed, policy=playing)
    print(f"dataset_path={written.absolute()}", file=out)


def export(out: TextIO, path: Path, output: Path, masked: bool) -> None:
    require_extra("export", "onnx", "onnx", "onnxscript", "onnxruntime")

    from rl_training.api.managed import load_policy
    from rl_training.export import onnx
    from rl_training.run.folder import best_checkpoint

    policy, had_masks = load_policy(best_checkpoint(path))
    with _writing(output, ".onnx"):
        graph, difference = onnx.export(policy, output, masked or had_masks)
    say(f"It agrees with predict on {onnx.ROUNDS * onnx.ROWS:,} observations.")
    print(f"onnx_path={output.absolute()}", file=out)
    print(f"inputs={','.join(graph.input_names)}\noutputs={','.join(graph.output_names)}", file=out)
    print(f"largest_difference={difference:.3g}", file=out)
