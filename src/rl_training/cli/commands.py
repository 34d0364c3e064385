"""What each command does. Torch is imported only once a config has passed its checks."""

import contextlib
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rl_training.algorithms import registry
from rl_training.cli.terminal import one_line, say, show_run
from rl_training.config.fields import positive_count
from rl_training.config.reading import ConfigSource, read_config, to_yaml
from rl_training.config.shipped import shipped_config, shipped_configs
from rl_training.envs.making import import_module, resolve_env_id, with_environment_resolved
from rl_training.errors import InputError, require_extra, warn
from rl_training.run.checking import config_of, require_trainable
from rl_training.run.resolving import resolve

if TYPE_CHECKING:
    from rl_training.run.environments import Remote
    from rl_training.run.run import Run
    from rl_training.run.training import TrainResult


def config_source(
    algo: str | None,
    env_id: str | None,
    file: Path | None,
    sets: list[str] | None,
    total: str | None,
) -> ConfigSource:
    if file is not None and algo is None:
        source = read_config(file)
    elif file is None and algo is not None and env_id is not None:
        algo = registry.AUTO if registry.is_auto(algo) else registry.get_algorithm_spec(algo).name
        env_id = resolve_env_id(env_id, may_import=True)
        shipped = shipped_config(algo, env_id)
        chosen = f"tuned config {algo}/{Path(shipped.name).name}" if shipped else "default settings"
        if not registry.is_auto(algo):
            say(f"Using the {chosen} for {algo} on {env_id}.")
        source = shipped or ConfigSource("", {"algo": algo, "env_id": env_id})
    elif file is None and algo is not None and any(x.startswith("dataset") for x in sets or []):
        source = ConfigSource("", {"algo": algo})
    else:
        raise InputError("Give either ALGO and ENV_ID, like `c51 CartPole-v1`, or --config FILE.")
    for assignment in [*(sets or []), *([] if total is None else [f"total_timesteps={total}"])]:
        source.set(assignment)
    return source


@contextlib.contextmanager
def _cluster(address: str | None, imports: list[str] | None) -> Iterator["Remote | None"]:
    if address is None:
        yield None
        return
    require_extra("--ray", "ray", "ray")
    from rl_training.envs.actors import RayEnvs

    with contextlib.closing(RayEnvs(address, imports or [], Path.cwd())) as cluster:
        yield cluster


def train(
    out: TextIO,
    source: ConfigSource,
    run_dir: Path | None,
    ray: str | None,
    imports: list[str] | None,
) -> None:
    with contextlib.ExitStack() as stack:
        with source.locating_errors():
            config = config_of(source.values)
            resolved = resolve(config)
            if train_fn := registry.own_train_fn(config.algo):
                if run_dir is not None or ray is not None:
                    flag = "--run-dir" if ray is None else "--ray"
                    raise InputError(f"{config.algo} has its own train_fn, which takes no {flag}.")
                _show_result(out, train_fn(resolved), config.backend)
                return
            cluster = stack.enter_context(_cluster(ray, imports))

            from rl_training.run.folder import RunFolder
            from rl_training.run.opening import run_at
            from rl_training.run.run import Run

            if run_dir is None:
                run = Run.new(config, cluster=cluster)
            else:
                run = run_at(RunFolder(run_dir), config, cluster)
        if registry.is_auto(config.algo):
            say(f"auto chose {run.config.algo}. The run's config.yaml has its settings.")
        _learn(out, run, resolved.total_timesteps)


def resume(
    out: TextIO, path: Path, total: str | None, ray: str | None, imports: list[str] | None
) -> None:
    steps = None if total is None else positive_count(total, "--total-timesteps")

    from rl_training.run.folder import RunFolder
    from rl_training.run.opening import open_run, run_to_resume

    with _cluster(ray, imports) as cluster:
        if path.is_dir():
            _learn(out, run_to_resume(RunFolder(path), cluster), steps)
        else:
            _learn(out, open_run(path, cluster=cluster), steps)


def _learn(out: TextIO, opened: "Run", total: int | None) -> None:
    from rl_training.run.callbacks import Callbacks
    from rl_training.run.progress import ProgressDisplay
    from rl_training.run.training import Training

    with contextlib.closing(opened.with_replay()) as run:
        total = run.config.total_timesteps if total is None else total
        try:
            with contextlib.closing(ProgressDisplay(run.config, total)) as display:
                result = Training(run, total, Callbacks(run, display))()
        except (KeyboardInterrupt, SystemExit):
            if run.location and (folder := run.location.folder).latest.exists():
                print(f"run_dir={folder.path}\ncheckpoint_path={folder.latest}", file=out)
                quoted = shlex.quote(str(folder.path))
                say(f"Stopped. To go on: rl-training resume --checkpoint {quoted}")
            raise
        _show_result(out, result, run.agent.backend)


def _show_result(out: TextIO, result: "TrainResult", backend: str) -> None:
    paths = result.run_dir, result.checkpoint_path, result.best_checkpoint_path
    show_run(out, backend, *paths, result.metrics)


def policy_named(name: str) -> Callable[[Any], Any]:
    """`module:function`, or a class, whose instance is then the policy."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise InputError(f"--policy takes module:function, not {name!r}.")
    import_module(module)
    if not callable(policy := getattr(sys.modules[module], attribute, None)):
        raise InputError(f"--policy: the module {module} has no function {attribute!r}.")
    return policy() if isinstance(policy, type) else policy


def evaluate(
    out: TextIO, path: Path, num_episodes: int | None, seed: int | None, policy: str | None
) -> None:
    from rl_training.agents.saving import saved_spec
    from rl_training.run.folder import RunFolder, best_checkpoint
    from rl_training.run.opening import run_in_file
    from rl_training.storage.file import read_checkpoint

    checkpoint = read_checkpoint(best_checkpoint(path))
    checkpoint.verify()
    spec = saved_spec(checkpoint)
    if policy is not None:
        with contextlib.closing(run_in_file(checkpoint)) as run:
            metrics = run.evaluate(num_episodes, seed, policy_named(policy))
        if path.is_dir() and num_episodes is None and seed is None:
            RunFolder(path).add_baselines({policy.rpartition(":")[2]: metrics})
    elif spec.evaluate_fn is registry.evaluate:
        with contextlib.closing(run_in_file(checkpoint)) as run:
            metrics = run.evaluate(num_episodes, seed)
    elif seed is None:
        metrics = spec.evaluate_fn(checkpoint.path, num_episodes)
    else:
        raise InputError(f"{spec.name} has its own evaluate_fn, which takes no --seed.")
    print(f"metrics={json.dumps(metrics)}", file=out)


def show_config(out: TextIO, source: ConfigSource) -> None:
    with source.locating_errors():
        config = config_of(source.values)
        config = (
            resolve(config) if registry.own_train_fn(config.algo) else require_trainable(config)
        )
    out.write(to_yaml(config.model_dump(mode="json")))


def show_algorithms(out: TextIO) -> None:
    if registry.is_auto(registry.AUTO):
        print("auto=Chooses an algorithm and its settings for the task (any actions)", file=out)
    for name in registry.list_algorithms():
        spec = registry.get_algorithm_spec(name)
        actions = "continuous" if spec.settings.continuous else "discrete"
        tuned = ", ".join(
            dict.fromkeys(source.values["env_id"] for source in shipped_configs(name))
        )
        details = f"{actions} actions" + (f"; tuned for {tuned}" if tuned else "")
        print(f"{name}={spec.description} ({details})", file=out)


def doctor(out: TextIO, name: str | None, sets: list[str] | None, file: Path | None) -> None:
    from rl_training.analysis.dataset_doctor import examine_dataset
    from rl_training.analysis.doctor import KEYS, examine
    from rl_training.datasets.reading import is_dataset

    source = ConfigSource("", {"algo": "any"}) if file is None else read_config(file)
    if name is not None:
        source.values |= {"dataset": {"path": name}} if is_dataset(name) else {"env_id": name}
    for assignment in sets or []:
        source.set(assignment)
    with source.locating_errors():
        config = config_of(source.values)
    if file is None and (idle := sorted(source.values.keys() - {"algo", "dataset", *KEYS})):
        warn(f"doctor checks the environment alone, so it ignores {', '.join(idle)}.")
    findings = []
    if config.env_id or config.dataset is None:
        config = with_environment_resolved(config, may_import=True)
        findings = examine(config)
    if config.dataset is not None:
        findings += examine_dataset(config)
    for finding in findings:
        print(f"{finding.topic}={finding.verdict}: {one_line(finding.detail)}", file=out)
    if any(finding.verdict == "error" for finding in findings):
        raise SystemExit(1)
