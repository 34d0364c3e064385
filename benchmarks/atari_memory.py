"""Resident memory for each step of Atari replay, between 20,000 and 200,000 steps."""

import sys
import tempfile

from benchmarks.replay_cost import resident_megabytes
from rl_training import DQN

FIRST, LAST = 20_000, 200_000


def main() -> None:
    # Few of this game's frames repeat, which makes it a hard case.
    env_id = sys.argv[1] if len(sys.argv) > 1 else "MsPacmanNoFrameskip-v4"
    settings = {"buffer_capacity": LAST, "learning_starts": LAST + 1, "n_step": 3}
    with tempfile.TemporaryDirectory() as folder:
        model = DQN(
            env_id=env_id, num_envs=8, eval_interval=0, output_dir=folder, algo_kwargs=settings
        )
        resident = []
        for total in (FIRST, LAST):
            model.learn(total)
            resident.append(resident_megabytes())
    each = (resident[1] - resident[0]) * 2**20 / (LAST - FIRST)
    print(f"{env_id}: {resident[0]:.0f} MB, then {resident[1]:.0f} MB: {each:,.0f} bytes a step.")


if __name__ == "__main__":
    main()
