"""Train 3-step DQN on CartPole, then score its best checkpoint on fresh episodes."""

import argparse

from rl_training import NStepDQN, TrainConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--total-timesteps", type=int, default=120_000)
parser.add_argument("--output-dir", default="runs")

if __name__ == "__main__":
    config = TrainConfig(
        algo="n_step_dqn",
        env_id="CartPole-v1",
        eval_interval=2_000,
        eval_episodes=30,
        stop_return=500,
        algo_kwargs={
            "n_step": 3,
            "gamma": 0.99,
            "double": True,
            "learning_rate": 5e-4,
            "target_update_interval": 100,
        },
        **vars(parser.parse_args()),
    )
    result = NStepDQN(config).learn()
    best = NStepDQN.load(result.best_checkpoint_path)
    print(f"run_dir={result.run_dir}")
    print(f"metrics={best.evaluate(num_episodes=20, seed=0)}")
