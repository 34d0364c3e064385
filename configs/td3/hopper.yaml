# Small networks for one CPU core. Needs: pip install ".[mujoco]"
algo: td3
env_id: Hopper-v5
total_timesteps: 300_000
eval_interval: 10_000
log_interval: 5_000
algo_kwargs:
  hidden_sizes: [128, 128]
  n_step: 4
  normalize_obs: true
  batch_size: 128
  learning_rate: 1e-3
  lr_schedule: linear
  tau: 0.01
  noise_std: 0.2
  learning_starts: 5_000
