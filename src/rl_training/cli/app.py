"""Commands and their flags. The work is imported late, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated

import typer

from rl_training import __version__
from rl_training.cli.terminal import command
from rl_training.errors import InputError
from rl_training.machine import collect_garbage_less

app = typer.Typer(
    help="Train, compare and export off-policy reinforcement learning agents.",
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
OutputDir = Annotated[
    Path | None, typer.Option(metavar="PARENT", help="Make the folder under this.")
]
RunDir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Start in exactly this folder, or continue there."),
]
Seeds = Annotated[
    str | None, typer.Option(metavar="0,1,2", help="A run for each seed, side by side.")
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="A Ray cluster, for the runs or for a single run's environments."
    ),
]
Policy = Annotated[
    str | None,
    typer.Option(metavar="MODULE:NAME", help="A function that plays in the agent's place."),
]
Workers = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Runs at a time. By default, they fill the cores."),
]


def _require_one_place(output_dir: Path | None, run_dir: Path | None) -> None:
    if output_dir is not None and run_dir is not None:
        raise InputError("Give either --output-dir or --run-dir, not both.")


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
    seeds: Seeds = None,
    output_dir: OutputDir = None,
    run_dir: RunDir = None,
    ray: Ray = None,
    workers: Workers = None,
    imports: Imports = None,
) -> None:
    """Train from a config file, or ALGO on ENV_ID.

    ALGO and ENV_ID take the shipped config, if there is one.
    """
    with command(imports) as out:
        from rl_training.cli import commands

        source = commands.config_source(algo, env_id, config, sets, total_timesteps)
        _require_one_place(output_dir, run_dir)
        if output_dir is not None:
            source.values["output_dir"] = str(output_dir)
        if seeds is not None:
            from rl_training.cli import studies

            studies.train_seeds(
                out, source, seeds, run_dir, studies.Resources(imports, ray, workers)
            )
        elif workers is not None:
            raise InputError("--workers needs --seeds. One seed will do: --seeds 0")
        else:
            commands.train(out, source, run_dir, ray, imports)


@app.command()
def resume(
    checkpoint: CheckpointPath,
    total_timesteps: Total = None,
    ray: Ray = None,
    imports: Imports = None,
) -> None:
    """Continue a run from its latest checkpoint, bit for bit."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.resume(out, checkpoint, total_timesteps, ray, imports)


@app.command("eval")
def evaluate(
    checkpoint: CheckpointPath,
    num_episodes: Annotated[int | None, typer.Option(metavar="N", help="Episodes to play.")] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Play fresh episodes, seeded S, S+1, ...")
    ] = None,
    policy: Policy = None,
    imports: Imports = None,
) -> None:
    """Score a checkpoint on greedy episodes.

    In a run folder, it takes the best one.
    """
    with command(imports) as out:
        from rl_training.cli import commands

        commands.evaluate(out, checkpoint, num_episodes, seed, policy)


@app.command()
def study(
    config: Annotated[Path, typer.Option(metavar="FILE", help="A study file.")],
    seeds: Seeds = None,
    output_dir: OutputDir = None,
    run_dir: RunDir = None,
    ray: Ray = None,
    workers: Workers = None,
    imports: Imports = None,
) -> None:
    """Train variants x environments x seeds.

    Repeating the command finishes what is left.
    """
    with command(imports) as out:
        from rl_training.cli import studies

        _require_one_place(output_dir, run_dir)
        studies.study(
            out, config, seeds, output_dir, run_dir, studies.Resources(imports, ray, workers)
        )


@app.command()
def tune(
    config: Annotated[Path, typer.Option(metavar="FILE", help="A tuning file.")],
    output_dir: OutputDir = None,
    run_dir: RunDir = None,
    ray: Ray = None,
    workers: Workers = None,
    imports: Imports = None,
) -> None:
    """Search for settings, and check the winner on fresh seeds.

    Repeating the command goes on.
    """
    with command(imports) as out:
        from rl_training.cli import studies

        _require_one_place(output_dir, run_dir)
        studies.tune(out, config, output_dir, run_dir, studies.Resources(imports, ray, workers))


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, studies, or their parents.")
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the numbers too.")] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write each figure as a file too.")
    ] = None,
    figure_format: Annotated[
        str | None, typer.Option(metavar="pdf|svg|png", help="Of those files. By default, pdf.")
    ] = None,
    imports: Imports = None,
) -> None:
    """Compare runs in one HTML file that works offline."""
    with command(imports) as out:
        from rl_training.cli import outputs

        outputs.report(out, folders, output, csv, figures, figure_format)


@app.command()
def record(
    checkpoint: CheckpointPath,
    output: Annotated[Path, typer.Option(metavar="FILE", help="An .mp4 or a .gif.")] = Path(
        "episode.mp4"
    ),
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="The episode's seed.")] = 0,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many steps.")
    ] = None,
    fps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1000, help="Steps a second. By default, real time."),
    ] = None,
    imports: Imports = None,
) -> None:
    """Film a greedy episode, beside its return distributions."""
    with command(imports) as out:
        from rl_training.cli import outputs

        outputs.record(out, checkpoint, output, seed, max_steps, fps)


@app.command()
def export(
    checkpoint: CheckpointPath,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path(
        "policy.onnx"
    ),
    action_mask: Annotated[
        bool, typer.Option("--action-mask", help="Take a mask even if training had none.")
    ] = False,
    imports: Imports = None,
) -> None:
    """Write the policy as ONNX.

    It goes from raw observations to the environment's actions.
    """
    with command(imports) as out:
        from rl_training.cli import outputs

        outputs.export(out, checkpoint, output, action_mask)


@app.command()
def dataset(
    checkpoint: CheckpointPath,
    output: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder.")],
    num_episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Play greedy episodes, in place of replay.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Seed them S, S+1, ...")] = None,
    policy: Policy = None,
    imports: Imports = None,
) -> None:
    """Write a run's replay, or new episodes, as a Minari dataset."""
    with command(imports) as out:
        from rl_training.cli import outputs

        outputs.dataset(out, checkpoint, output, num_episodes, seed, policy)


@app.command("config")
def show_config(
    algo: Algo = None,
    env_id: EnvId = None,
    config: Config = None,
    sets: Sets = None,
    total_timesteps: Total = None,
    imports: Imports = None,
) -> None:
    """Check a config as `train` does, and print every active key."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.show_config(
            out, commands.config_source(algo, env_id, config, sets, total_timesteps)
        )


@app.command("list")
def list_algorithms(imports: Imports = None) -> None:
    """List the algorithms, and the environments they are tuned for."""
    with command(imports) as out:
        from rl_training.cli import commands

        commands.show_algorithms(out)


@app.command()
def doctor(
    env_id: Annotated[
        str | None, typer.Argument(help="A Gymnasium id, module:Id, or a dataset.")
    ] = None,
    config: Config = None,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set env_kwargs, wrappers or dataset."),
    ] = None,
    imports: Imports = None,
) -> None:
    """Check an environment or a dataset before a long run.

    Exits with 1 if training on it would fail.
    """
    with command(imports) as out:
        from rl_training.cli import commands

        commands.doctor(out, env_id, sets, config)


def main() -> None:
    collect_garbage_less()
    app(prog_name="rl-training")
