# A small network that learns Pong on one CPU core. Needs: pip install ".[atari]"
algo: c51
env_id: PongNoFrameskip-v4
total_timesteps: 700_000
device: cpu
num_envs: 8
eval_interval: 50_000
eval_episodes: 8
log_interval: 10_000
stop_return: 20.8
atari:
  crop_top: 34  # the score and a wall
  crop_bottom: 16  # the other wall
  screen_size: 50  # all of which the small encoder covers
  subtract_background: true
algo_kwargs:
  encoder: small
  hidden_sizes: [256]
  layer_norm: true
  v_min: -4
  v_max: 4
  n_step: 10
  learning_rate: 5e-4
  lr_schedule: linear
  batch_size: 32
  learning_starts: 5_000
  train_frequency: 4
  target_update_interval: 2_000
  epsilon_end: 0.01
  exploration_steps: 50_000
  buffer_capacity: 100_000
