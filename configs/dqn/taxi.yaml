# Taxi gives an action mask in `info`, and it is obeyed without any setting.
algo: dqn
env_id: Taxi-v4
total_timesteps: 40_000
device: cpu  # these networks are too small to gain from a GPU
eval_interval: 10_000
eval_episodes: 200
algo_kwargs:
  gamma: 0.95
  double: true
  train_frequency: 2
  exploration_steps: 30_000
