"""A run's replay, or episodes that are played for the purpose, as a Minari dataset."""

from pathlib import Path

from rl_training.datasets.recording import Recording, in_replay
from rl_training.envs.wrappers import changing
from rl_training.errors import InputError, require_extra
from rl_training.run.evaluation import Controller
from rl_training.run.run import Run


def write_dataset(
    run: Run, path: Path, episodes: int | None, seed: int | None, policy: Controller | None
) -> None:
    require_extra("Writing a dataset", "minari", "minari", "h5py")
    from rl_training.datasets.minari_format import write_minari

    if path.exists():
        raise InputError(f"{path} exists already. Give the name of a new folder.")
    if episodes is not None:
        run.evaluate(episodes, seed, policy, log := Recording())
        write_minari(path, log.spaces, log)
        return
    if seed is not None or policy is not None:
        raise InputError("A seed or a policy is for new episodes. Give their number too.")
    if names := changing(run.config.wrappers) * (run.environments.wrapping is not None):
        raise InputError(
            f"Replay holds what {names[0]} made of each step, and a dataset holds the bare "
            "environment's steps. Give a number of episodes, to play new ones."
        )
    agent, replay = run.agent, run.agent.replay
    with agent.lock.mutex:
        if not len(replay):
            raise InputError("Replay is empty. A best checkpoint holds none.")
        replay.open()
        longest = agent.settings.n_step_start or agent.settings.n_step
        single_steps = longest == 1 or replay.sequences is not None
        spaces = agent.observations.space(), agent.actions.space()
        write_minari(
            path, spaces, in_replay(replay, single_steps, agent.observations, agent.actions)
        )
