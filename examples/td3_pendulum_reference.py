"""Train TD3 on Pendulum, with a callback that reports each evaluation."""

import argparse

from rl_training import TD3, Callback


class Report(Callback):
    def on_eval(self, model: TD3, metrics: dict[str, float]) -> None:
        print(f"step {model.total_steps}: {metrics['eval_return_mean']:.0f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--total-timesteps", type=int, default=20_000)
parser.add_argument("--output-dir", default="runs")

if __name__ == "__main__":
    settings = {"hidden_sizes": [64, 64], "batch_size": 128, "gamma": 0.98}
    model = TD3(env_id="Pendulum-v1", algo_kwargs=settings, **vars(parser.parse_args()))
    result = model.learn(callbacks=[Report()])
    print(f"run_dir={result.run_dir}")
    print(f"metrics={model.evaluate(num_episodes=20, seed=0)}")
