# Needs the minatar extra: pip install ".[minatar]"
algo: rainbow
env_id: MinAtar/Breakout-v1
total_timesteps: 500_000
num_envs: 8
eval_interval: 10_000
eval_episodes: 30
algo_kwargs:
  v_min: 0
  v_max: 10
  encoder: small
  hidden_sizes: [128]
  batch_size: 32
  learning_rate: 5e-4
  learning_starts: 5_000
  train_frequency: 4
  target_update_interval: 1_000
