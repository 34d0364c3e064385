"""`auto` on Atari with a replay of a million steps: its memory, and its resume after SIGKILL."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import rl_training

CAPACITY = 1_000_000
SAVED, KILLED, LAST = (CAPACITY + steps for steps in (20_000, 30_000, 36_000))


def train(folder: Path, env_id: str) -> None:
    rl_training.Auto(
        env_id=env_id,
        num_envs=16,
        device="cpu",
        total_timesteps=LAST,
        log_interval=2_000,
        eval_interval=0,
        checkpoint_interval=SAVED,
        output_dir=folder,
        algo_kwargs={"buffer_capacity": CAPACITY, "learning_starts": CAPACITY},
    ).learn()


def losses(folder: Path) -> dict[int, float]:
    """By step, since the checkpoint."""
    texts = (path.read_text() for path in folder.glob("*/metrics.jsonl"))
    rows = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
    return {row["step"]: row["metrics"]["loss"] for row in rows if row["step"] > SAVED}


def peak_gigabytes(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def main() -> None:
    env_id = sys.argv[1] if sys.argv[1:] else "MsPacmanNoFrameskip-v4"  # few of its frames repeat
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        process = multiprocessing.get_context("spawn").Process(target=train, args=(folder, env_id))
        process.start()
        while KILLED not in (before := losses(folder)):
            if not process.is_alive():
                sys.exit("The run ended before it could be killed.")
            time.sleep(1)
        process.kill()
        process.join()
        rl_training.load(next(folder.iterdir())).learn()
        print(
            f"{env_id}: at most {peak_gigabytes(resource.RUSAGE_CHILDREN):.2f} GB before the kill, "
            f"and {peak_gigabytes(resource.RUSAGE_SELF):.2f} GB after it. The {len(before)} losses "
            f"logged between the checkpoint and the kill came again exactly: "
            f"{before.items() <= losses(folder).items()}."
        )


if __name__ == "__main__":
    main()
