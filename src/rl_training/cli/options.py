"""The arguments and flags that several commands take, and reading their values."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rl_training.cli.terminal import say
from rl_training.errors import InputError

if TYPE_CHECKING:
    from rl_training.config.reading import ConfigSource


def flag(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, **limits)


Algo = Annotated[str | None, Argument(help="An algorithm, as `list` names it.")]
EnvId = Annotated[str | None, Argument(help="A Gymnasium id, or module:Id.")]
Config = Annotated[Path | None, flag("FILE", "A YAML or JSON config.")]
Sets = Annotated[
    list[str] | None,
    flag("KEY=VALUE", "Change a key, like algo_kwargs.gamma=0.9. KEY= removes one.", "--set"),
]
Total = Annotated[str | None, flag("N", "Environment steps from the start of the run.")]
Imports = Annotated[
    list[str] | None,
    flag("MODULE", "A module that registers your environment, wrapper or algorithm.", "--import"),
]
CheckpointPath = Annotated[Path, flag("PATH", "A checkpoint file or a run folder.")]
OutputDir = Annotated[Path | None, flag("PARENT", "Make the folder under this.")]
RunDir = Annotated[Path | None, flag("FOLDER", "Start in exactly this folder, or continue there.")]
Seeds = Annotated[str | None, flag("0,1,2", "A run for each seed, side by side.")]
Ray = Annotated[str | None, flag("ADDRESS", "A Ray cluster, for runs or one run's environments.")]
Policy = Annotated[str | None, flag("MODULE:NAME", "A function that plays in the agent's place.")]
Workers = Annotated[int | None, flag("N", "Runs at a time. By default, all that fit.", min=1)]


def require_one_place(output_dir: Path | None, run_dir: Path | None) -> None:
    if output_dir is not None and run_dir is not None:
        raise InputError("Give either --output-dir or --run-dir, not both.")


def config_source(
    algo: Algo, env_id: EnvId, file: Config, sets: Sets, total: Total
) -> "ConfigSource":
    from rl_training.algorithms import registry
    from rl_training.config.reading import ConfigSource, read_config
    from rl_training.config.shipped import shipped_config
    from rl_training.envs.factory import resolve_env_id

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


def policy_named(name: Policy) -> Callable[[Any], Any] | None:
    """`module:function`, or a class, whose instance is then the policy."""
    from rl_training.envs.factory import import_module

    if name is None:
        return None
    module, _, attribute = name.rpartition(":")
    if not module:
        raise InputError(f"--policy takes module:function, not {name!r}.")
    import_module(module)
    if not callable(policy := getattr(sys.modules[module], attribute, None)):
        raise InputError(f"--policy: the module {module} has no function {attribute!r}.")
    return policy() if isinstance(policy, type) else policy
