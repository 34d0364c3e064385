# DI-engine's benchmark recipe, which is sized for a GPU. Needs: pip install ".[atari]"
algo: c51
env_id: QbertNoFrameskip-v4
total_timesteps: 10_000_000
num_envs: 8
eval_interval: 40_000  # 4,000 updates
eval_episodes: 8
log_interval: 10_000
algo_kwargs:
  encoder: wide
  hidden_sizes: [512, 512]
  n_atom: 51
  v_min: -10
  v_max: 10
  n_step: 3
  double: true
  gamma: 0.99
  learning_rate: 1e-4
  max_grad_norm: null
  batch_size: 32
  train_frequency: 100
  gradient_steps: 10
  target_update_interval: 5_000  # 500 updates
  epsilon_schedule: exponential
  epsilon_start: 1
  epsilon_end: 0.05
  exploration_steps: 1_000_000
  buffer_capacity: 400_000
  prioritized: true
