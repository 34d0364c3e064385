# A small network for one CPU core. Needs: pip install ".[atari]"
algo: c51
env_id: SpaceInvadersNoFrameskip-v4
total_timesteps: 1_000_000
device: cpu
num_envs: 8
eval_interval: 100_000
eval_episodes: 12
log_interval: 10_000
atari:
  screen_size: 75  # all of which the small encoder covers
algo_kwargs:
  encoder: small
  hidden_sizes: [256]
  layer_norm: true
  v_min: 0
  v_max: 10
  n_step: 10
  learning_rate: 5e-4
  lr_schedule: linear
  batch_size: 32
  learning_starts: 10_000
  train_frequency: 8
  target_update_interval: 4_000
  epsilon_end: 0.01
  exploration_steps: 100_000
  buffer_capacity: 200_000
