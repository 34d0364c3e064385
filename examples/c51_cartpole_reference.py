"""Train C51 on CartPole, then look at the returns that it expects from an upright pole."""

import argparse

from rl_training import C51

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--total-timesteps", type=int, default=120_000)
parser.add_argument("--output-dir", default="runs")

if __name__ == "__main__":
    # The support must cover the discounted returns: here from 0 to 1 / (1 - 0.99).
    settings = {"v_min": 0, "v_max": 100, "n_step": 3, "double": True, "train_frequency": 2}
    model = C51(
        env_id="CartPole-v1", stop_return=500, algo_kwargs=settings, **vars(parser.parse_args())
    )
    result = model.learn()
    print(f"run_dir={result.run_dir}")
    print(f"metrics={result.metrics}")

    support, probabilities = model.return_distribution([0, 0, 0, 0])
    for push, chances in zip(("left", "right"), probabilities, strict=True):
        print(
            f"{push}: mean {chances @ support:.1f}, P(above 90) {chances[support > 90].sum():.2f}"
        )
