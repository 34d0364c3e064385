"""The table of commands. Each imports its work late, so that `--help` answers at once."""

import typer

from rl_training import __version__
from rl_training.cli import outputs, runs, studies
from rl_training.machine import collect_garbage_less

app = typer.Typer(
    help="Train, compare and export off-policy reinforcement learning agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(runs.train)
app.command("resume")(runs.resume)
app.command("eval")(runs.evaluate)
app.command("study")(studies.study)
app.command("tune")(studies.tune)
app.command("report")(outputs.report)
app.command("record")(outputs.record)
app.command("export")(outputs.export)
app.command("dataset")(outputs.dataset)
app.command("config")(runs.show_config)
app.command("list")(runs.list_algorithms)
app.command("doctor")(runs.doctor)


def _show(asked: bool) -> None:
    if asked:
        print(f"rl-training {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show, help="Show the version."),
) -> None:
    """Options that come before a command."""


def main() -> None:
    collect_garbage_less()
    app(prog_name="rl-training")
