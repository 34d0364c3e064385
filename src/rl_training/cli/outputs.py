"""The commands that make files of runs: `report`, `record`, `export` and `dataset`."""

import contextlib
import io
import json
import math
from collections.abc import Iterator
from csv import writer as csv_writer
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rl_training.cli import options
from rl_training.cli.options import flag
from rl_training.cli.terminal import command, say, show_table
from rl_training.errors import InputError, require_extra, warn
from rl_training.storage.atomic import write_text

if TYPE_CHECKING:
    from rl_training.export.playing import SavedPolicy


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
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, studies or parents.")],
    output: Annotated[Path, flag("FILE", "The page to write.")] = Path("report.html"),
    csv: Annotated[Path | None, flag("FILE", "Write the numbers too.")] = None,
    figures: Annotated[Path | None, flag("FOLDER", "Write each figure as a file too.")] = None,
    figure_format: Annotated[str | None, flag("pdf|svg|png", "For those. By default, pdf.")] = None,
    imports: options.Imports = None,
) -> None:
    """Compare runs in one HTML file that works offline."""
    with command(imports) as out:
        require_extra("report", "report", "plotly", *["matplotlib"] * (figures is not None))
        if figure_format is not None and figures is None:
            raise InputError("--figure-format needs --figures FOLDER.")
        if (suffix := "." + (figure_format or "pdf").lower()) not in (".pdf", ".svg", ".png"):
            raise InputError(f"--figure-format is pdf, svg or png, not {figure_format!r}.")

        from rl_training.analysis.comparison import Comparison
        from rl_training.analysis.report import render, sections
        from rl_training.analysis.results import load_results

        comparison = Comparison(*load_results(folders))
        if csv is not None:
            with _writing(csv, ".csv"):
                text = io.StringIO()
                rows = (map(_cell, row) for row in comparison.numbers())
                csv_writer(text, lineterminator="\n").writerows(rows)
                write_text(csv, text.getvalue())
            print(f"csv_path={csv.absolute()}", file=out)
        parts = list(sections(comparison))
        if figures is not None:
            from rl_training.analysis.figures import save_figures

            with _writing(figures / f"figure{suffix}", suffix):
                charts = [x for part in parts if isinstance(part, list) for x in part]
                save_figures(charts, figures, suffix)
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
    checkpoint: options.CheckpointPath,
    output: Annotated[Path, flag("FILE", "An .mp4 or a .gif.")] = Path("episode.mp4"),
    seed: Annotated[int, flag("S", "The episode's seed.", min=0)] = 0,
    max_steps: Annotated[int | None, flag("N", "Stop after this many steps.", min=1)] = None,
    fps: Annotated[int | None, flag("N", "By default, real time.", min=1, max=1000)] = None,
    imports: options.Imports = None,
) -> None:
    """Film a greedy episode, beside its return distributions."""
    with command(imports) as out:
        require_extra("record", "video", "imageio_ffmpeg", "PIL")
        from rl_training.export import playing, video

        run = playing.best_of(checkpoint)
        if substitution := run.environments.own.substitution(training=False):
            warn(substitution)
        with _writing(output, *video.FORMATS):
            last = video.record(run, output, seed, max_steps, fps)
        metrics = {"episode_return": last.total_reward, "episode_length": last.step}
        print(f"video_path={output.absolute()}\nmetrics={json.dumps(metrics)}", file=out)


def _export_onnx(saved: "SavedPolicy", output: Path, masked: bool) -> dict[str, object]:
    from rl_training.export import onnx

    graph, difference = onnx.export(saved.policy, output, masked)
    names = {"inputs": ",".join(graph.input_names), "outputs": ",".join(graph.output_names)}
    return {"onnx_path": output.absolute(), **names, "largest_difference": f"{difference:.3g}"}


def _export_c(saved: "SavedPolicy", output: Path, masked: bool, prefix: str) -> dict[str, object]:
    from rl_training.export import c

    made = c.export(saved.policy, output, masked, saved.names, prefix, saved.warnings)
    facts: dict[str, object] = {"c_path": output.absolute(), "header_path": made.header.absolute()}
    facts |= {key: getattr(made, key) for key in ("flash_bytes", "ram_bytes", "operations")}
    if made.difference is None:
        warn("No C compiler was found, so the files have not been checked against predict.")
        return facts
    return facts | {"largest_difference": f"{made.difference:.3g}"}


def export(
    checkpoint: options.CheckpointPath,
    output: Annotated[Path, flag("FILE", "An .onnx or a .c file.")] = Path("policy.onnx"),
    action_mask: Annotated[
        bool, Option("--action-mask", help="Take a mask even if training had none.")
    ] = False,
    prefix: Annotated[str | None, flag("NAME", "Of the names in C. By default, policy.")] = None,
    imports: options.Imports = None,
) -> None:
    """Write the policy as ONNX, or as C.

    It goes from raw observations to the environment's actions.
    """
    with command(imports) as out, _writing(output, ".onnx", ".c"):
        if not (is_c := output.suffix.lower() == ".c"):
            require_extra("export", "onnx", "onnx", "onnxscript", "onnxruntime")
        if prefix is not None and not is_c:
            raise InputError("--prefix is for C. Give an --output that ends in .c.")
        from rl_training.export import playing, probes

        masked = (saved := playing.saved_policy(checkpoint)).had_masks or action_mask
        if is_c:
            facts = _export_c(saved, output, masked, "policy" if prefix is None else prefix)
        else:
            facts = _export_onnx(saved, output, masked)
        if "largest_difference" in facts:
            say(f"It agrees with predict on {probes.ROUNDS * probes.ROWS:,} observations.")
        for warning in saved.warnings:
            warn(warning)
        print("\n".join(f"{key}={value}" for key, value in facts.items()), file=out)


def dataset(
    checkpoint: options.CheckpointPath,
    output: Annotated[Path, flag("FOLDER", "A new folder.")],
    num_episodes: Annotated[int | None, flag("N", "Play greedy episodes, not replay.")] = None,
    seed: Annotated[int | None, flag("S", "Seed them S, S+1, ...")] = None,
    policy: options.Policy = None,
    imports: options.Imports = None,
) -> None:
    """Write a run's replay, or new episodes, as a Minari dataset."""
    with command(imports) as out:
        from rl_training.api.managed import ManagedAlgorithm

        playing = options.policy_named(policy)
        with ManagedAlgorithm.load(checkpoint) as model:
            written = model.save_dataset(
                output, num_episodes=num_episodes, seed=seed, policy=playing
            )
        print(f"dataset_path={written.absolute()}", file=out)
