"""Commands and their flags. The work is imported late, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated

import typer

from rl_training import __version__
from rl_training.cli.terminal import command

app = typer.Typer(
    help="Train, resume and evaluate off-policy reinforcement learning agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Algo = Annotated[str | None, typer.Argument(help="An algorithm, as `list` names it.")]
EnvId = Annotated[str | None, typer.Argument(help="A Gymnasium id, or module:Id.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML or JSON config.")]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key, like algo_kwargs.gamma=0.9. KEY= removes one.",
    ),
]
Total = Annotated[
    str | None, typer.Option(metavar="N", help="Environment steps from the start of the run.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="Import a module that registers your environment, wrapper or algorithm.",
    ),
]
CheckpointPath = Annotated[
    Path, typer.Option(metavar="PATH", help="A checkpoint file or a run folder.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rl-training {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Options that come before a command."""


@app.command()
def train(
    algo: Algo = None,
    env_id: EnvId = None,
    config: Config = None,
    sets: Sets = None,
    total_timesteps: Total = None,
    output_dir: Annotated[
        Path | None, typer.Option(metavar="PARENT", help="Make the run's new folder under this.")
    ] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Start the run in this folder, or continue it there."),
    ] = None,
    imports: Imports = None,
) -> None:
    """Train from a config file, or ALGO on ENV_ID (with a shipped config if there is one)."""
    with command(imports) as out:
        from rl_training.cli import commands

        source = commands.config_source(algo, env_id, config, sets, total_timesteps)
        commands.train(out, source, output_dir, run_dir)


@app.command()
def resume(
    checkpoint: CheckpointPath, total_timesteps: Total = None, imports: Imports = None
) -> None:
    """Continue a run from its latest checkpoint, bit for bit."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.resume(out, checkpoint, total_timesteps)


@app.command("eval")
def evaluate(
    checkpoint: CheckpointPath,
    num_episodes: Annotated[int | None, typer.Option(metavar="N", help="Episodes to play.")] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Play fresh episodes, seeded S, S+1, ...")
    ] = None,
    imports: Imports = None,
) -> None:
    """Score a checkpoint, or a run folder's best one, on greedy episodes."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.evaluate(out, checkpoint, num_episodes, seed)


@app.command("config")
def show_config(
    algo: Algo = None,
    env_id: EnvId = None,
    config: Config = None,
    sets: Sets = None,
    total_timesteps: Total = None,
    imports: Imports = None,
) -> None:
    """Check a config and print it with every active key, as `train` would run it."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.show_config(
            out, commands.config_source(algo, env_id, config, sets, total_timesteps)
        )


@app.command("list")
def list_algorithms(imports: Imports = None) -> None:
    """List the algorithms, and the environments that they have tuned configs for."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.show_algorithms(out)


@app.command()
def doctor(
    env_id: Annotated[str, typer.Argument(help="A Gymnasium id, or module:Id.")],
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set env_kwargs.NAME or wrappers."),
    ] = None,
    imports: Imports = None,
) -> None:
    """Check an environment before a long run. Exits with 1 if training on it would fail."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.doctor(out, env_id, sets)


def main() -> None:
    app(prog_name="rl-training")
