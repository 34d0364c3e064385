"""`auto` on each plant, beside a classical controller that is tuned for that draw."""

import argparse
import tempfile
import time

from benchmarks.measuring import print_header
from benchmarks.plants.controllers import SCORING_SEEDS, mean_cost, tuned
from benchmarks.plants.models import PLANTS
from rl_training import Auto


def row(name: str, draw: int, seed: int, steps: int) -> str:
    plant = PLANTS[name](draw)
    classical = mean_cost(plant, tuned(plant, plant.controller, plant.bounds), SCORING_SEEDS)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        task = {"env_id": f"{name}-v0", "env_kwargs": {"draw": draw}, "total_timesteps": steps}
        model = Auto(**task, seed=seed, threads=1, eval_interval=0, output_dir=folder)
        model.learn(progress=False)
        minutes = (time.process_time() - start) / 60
        scores = model.evaluate(num_episodes=len(SCORING_SEEDS), seed=SCORING_SEEDS[0])
    ours = -scores["eval_return_mean"]
    figures = f"{classical:.4g} | {ours:.4g} | {ours / classical:.2f} | {minutes:.1f}"
    return f"| {name} | {draw} | {seed} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--draws", type=int, default=1, help="how many of each plant")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--held-out", action="store_true", help="only for a finished recipe")
    options = parser.parse_args()
    print_header(["Plant", "Draw", "Seed", "Controller's cost", "auto's cost", "Ratio", "Minutes"])
    for name in options.plants:
        for draw in range(options.held_out, 2 * options.draws, 2):
            for seed in options.seeds:
                print(row(name, draw, seed, options.steps), flush=True)


if __name__ == "__main__":
    main()
