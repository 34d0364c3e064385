"""`auto` on each plant, beside a classical controller that is tuned for that draw."""

import argparse
import tempfile
import time
from collections.abc import Iterator

from benchmarks.measuring import print_header
from benchmarks.plants.controllers import SCORING_SEEDS, mean_cost, tuned
from benchmarks.plants.models import PLANTS
from benchmarks.plants.processes import PROCESSES
from rl_training import Auto

COLUMNS = ["Plant", "Draw", "Seed", "Controller's cost", "auto's cost", "Ratio"]
COLUMNS += ["history", "action_repeat", "Minutes"]


def rows(name: str, draw: int, seeds: list[int], steps: int) -> Iterator[str]:
    plant = (PLANTS | PROCESSES)[name](draw)
    classical = mean_cost(plant, tuned(plant, plant.controller, plant.bounds), SCORING_SEEDS)
    task = {"env_id": f"{name}-v0", "env_kwargs": {"draw": draw}, "total_timesteps": steps}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            model = Auto(**task, seed=seed, threads=1, eval_interval=0, output_dir=folder)
            model.learn(progress=False)
            minutes = (time.process_time() - start) / 60
            scores = model.evaluate(num_episodes=len(SCORING_SEEDS), seed=SCORING_SEEDS[0])
        ours, settings = -scores["eval_return_mean"], model.agent.settings
        figures = f"{classical:.4g} | {ours:.4g} | {ours / classical:.2f}"
        timing = f"{settings.history} | {settings.action_repeat}"
        yield f"| {name} | {draw} | {seed} | {figures} | {timing} | {minutes:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS | PROCESSES, default=list(PLANTS))
    parser.add_argument("--draws", type=int, default=1, help="how many of each plant")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--held-out", action="store_true", help="only for a finished recipe")
    options = parser.parse_args()
    if not options.held_out and PROCESSES.keys() & options.plants:
        parser.error("pcgym's plants are held out, so they need --held-out.")
    print_header(COLUMNS)
    for name in options.plants:
        for draw in [0] if name in PROCESSES else range(options.held_out, 2 * options.draws, 2):
            for row in rows(name, draw, options.seeds, options.steps):
                print(row, flush=True)


if __name__ == "__main__":
    main()
