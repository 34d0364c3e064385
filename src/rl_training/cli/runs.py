"""The commands for a single run: `train`, `resume`, `eval`, `config`, `list` and `doctor`."""

import contextlib
import functools
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument

from rl_training.cli import options
from rl_training.cli.options import flag
from rl_training.cli.studies import run_all
from rl_training.cli.terminal import command, one_line, say, show_run
from rl_training.errors import InputError, require_extra, warn

if TYPE_CHECKING:
    from rl_training.run.environments import Remote
    from rl_training.run.folder import RunFolder


@contextlib.contextmanager
def _cluster(address: str | None, imports: list[str] | None) -> Iterator["Remote | None"]:
    if address is None:
        yield None
        return
    require_extra("--ray", "ray", "ray")
    from rl_training.envs.actors import RayEnvs

    with contextlib.closing(RayEnvs(address, imports or [], Path.cwd())) as cluster:
        yield cluster


def _show_stop(out: TextIO, folder: "RunFolder") -> None:
    print(f"run_dir={folder.path}\ncheckpoint_path={folder.latest}", file=out)
    say(f"Stopped. To go on: rl-training resume --checkpoint {shlex.quote(str(folder.path))}")


def train(
    algo: options.Algo = None,
    env_id: options.EnvId = None,
    config: options.Config = None,
    sets: options.Sets = None,
    total_timesteps: options.Total = None,
    seeds: options.Seeds = None,
    output_dir: options.OutputDir = None,
    run_dir: options.RunDir = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    imports: options.Imports = None,
) -> None:
    """Train from a config file, or ALGO on ENV_ID.

    ALGO and ENV_ID take the shipped config, if there is one.
    """
    with command(imports) as out, contextlib.ExitStack() as stack:
        from rl_training.algorithms import registry
        from rl_training.run.spec import config_of, resolve

        source = options.config_source(algo, env_id, config, sets, total_timesteps)
        options.require_one_place(output_dir, run_dir)
        if output_dir is not None:
            source.values["output_dir"] = str(output_dir)
        if seeds is not None:
            from rl_training.studies.planning import plan_seeds, seeds_in

            study = plan_seeds(source, seeds_in(seeds), run_dir)
            return run_all(out, study, (imports, ray, workers))
        if workers is not None:
            raise InputError("--workers needs --seeds. One seed will do: --seeds 0")
        with source.locating_errors():
            resolved = resolve(written := config_of(source.values))
            if train_fn := registry.own_train_fn(written.algo):
                if run_dir is not None or ray is not None:
                    name = "--run-dir" if ray is None else "--ray"
                    raise InputError(f"{written.algo} has its own train_fn, which takes no {name}.")
                return show_run(out, train_fn(resolved), written.backend)
            from rl_training.run.run import Run

            run = Run.start(written, run_dir, stack.enter_context(_cluster(ray, imports)))
        if registry.is_auto(written.algo):
            say(f"auto chose {run.state.config.algo}. The run's config.yaml has its settings.")
        total = resolved.total_timesteps if run_dir else None
        run.finish(total, functools.partial(_show_stop, out))
        show_run(out, run.result(), run.state.agent.backend)


def resume(
    checkpoint: options.CheckpointPath,
    total_timesteps: options.Total = None,
    threads: Annotated[str | None, flag("N", "Another thread count, or auto.")] = None,
    ray: options.Ray = None,
    imports: options.Imports = None,
) -> None:
    """Continue a run from its latest checkpoint, bit for bit."""
    with command(imports) as out, _cluster(ray, imports) as cluster:
        from rl_training.config.fields import positive_count
        from rl_training.run.run import Run

        given = total_timesteps
        total = None if given is None else positive_count(given, "--total-timesteps")
        run = Run.resume(checkpoint, total, functools.partial(_show_stop, out), threads, cluster)
        show_run(out, run.result(), run.state.agent.backend)


def evaluate(
    checkpoint: options.CheckpointPath,
    num_episodes: Annotated[int | None, flag("N", "Episodes to play.")] = None,
    seed: Annotated[int | None, flag("S", "Play fresh episodes, seeded S, S+1, ...")] = None,
    policy: options.Policy = None,
    imports: options.Imports = None,
) -> None:
    """Score a checkpoint on greedy episodes.

    In a run folder, it takes the best one.
    """
    with command(imports) as out:
        from rl_training.agents.saving import saved_spec
        from rl_training.algorithms import registry
        from rl_training.api.managed import ManagedAlgorithm
        from rl_training.run.folder import best_checkpoint
        from rl_training.storage.file import read_checkpoint

        (saved := read_checkpoint(best_checkpoint(checkpoint))).verify()
        if (spec := saved_spec(saved)).evaluate_fn is registry.evaluate or policy is not None:
            is_baseline = policy and checkpoint.is_dir() and num_episodes is None and seed is None
            with ManagedAlgorithm.load(checkpoint if is_baseline else saved.path) as model:
                playing = options.policy_named(policy)
                if is_baseline and playing:
                    metrics = model.add_baseline(str(policy).rpartition(":")[2], playing)
                else:
                    metrics = model.evaluate(num_episodes=num_episodes, seed=seed, policy=playing)
        elif seed is None:
            metrics = spec.evaluate_fn(saved.path, num_episodes)
        else:
            raise InputError(f"{spec.name} has its own evaluate_fn, which takes no --seed.")
        print(f"metrics={json.dumps(metrics)}", file=out)


def show_config(
    algo: options.Algo = None,
    env_id: options.EnvId = None,
    config: options.Config = None,
    sets: options.Sets = None,
    total_timesteps: options.Total = None,
    imports: options.Imports = None,
) -> None:
    """Check a config as `train` does, and print every active key."""
    with command(imports) as out:
        from rl_training.algorithms.registry import own_train_fn
        from rl_training.config.reading import to_yaml
        from rl_training.run.spec import config_of, resolve
        from rl_training.run.state import require_trainable

        source = options.config_source(algo, env_id, config, sets, total_timesteps)
        with source.locating_errors():
            written = config_of(source.values)
            checked = (resolve if own_train_fn(written.algo) else require_trainable)(written)
        out.write(to_yaml(checked.model_dump(mode="json")))


def list_algorithms(imports: options.Imports = None) -> None:
    """List the algorithms, and the environments they are tuned for."""
    with command(imports) as out:
        from rl_training.algorithms import registry
        from rl_training.config.shipped import shipped_configs

        print("auto=Chooses an algorithm and its settings for the task (any actions)", file=out)
        for spec in map(registry.get_algorithm_spec, registry.list_algorithms()):
            actions = "continuous" if spec.settings.continuous else "discrete"
            tuned = dict.fromkeys(source.values["env_id"] for source in shipped_configs(spec.name))
            details = f"{actions} actions" + (f"; tuned for {', '.join(tuned)}" if tuned else "")
            print(f"{spec.name}={spec.description} ({details})", file=out)


def doctor(
    env_id: Annotated[str | None, Argument(help="A Gymnasium id, module:Id, or a dataset.")] = None,
    config: options.Config = None,
    sets: Annotated[
        list[str] | None, flag("KEY=VALUE", "Set env_kwargs, wrappers or dataset.", "--set")
    ] = None,
    imports: options.Imports = None,
) -> None:
    """Check an environment or a dataset before a long run.

    Exits with 1 if training on it would fail.
    """
    with command(imports) as out:
        from rl_training.analysis.dataset_doctor import examine_dataset
        from rl_training.analysis.doctor import KEYS, examine
        from rl_training.config.reading import ConfigSource, read_config
        from rl_training.datasets.reading import is_dataset
        from rl_training.envs.factory import with_environment_resolved
        from rl_training.run.spec import config_of

        source = ConfigSource("", {"algo": "any"}) if config is None else read_config(config)
        if env_id is not None:
            source.values |= (
                {"dataset": {"path": env_id}} if is_dataset(env_id) else {"env_id": env_id}
            )
        for assignment in sets or []:
            source.set(assignment)
        with source.locating_errors():
            written, findings = config_of(source.values), []
        if config is None and (idle := sorted(source.values.keys() - {"algo", "dataset", *KEYS})):
            warn(f"doctor checks the environment alone, so it ignores {', '.join(idle)}.")
        if written.env_id or written.dataset is None:
            findings = examine(written := with_environment_resolved(written, may_import=True))
        if written.dataset is not None:
            findings += examine_dataset(written)
        for finding in findings:
            print(f"{finding.topic}={finding.verdict}: {one_line(finding.detail)}", file=out)
        if any(finding.verdict == "error" for finding in findings):
            raise SystemExit(1)
