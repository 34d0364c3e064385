algo: c51
env_id: Acrobot-v1
total_timesteps: 80_000
device: cpu  # these networks are too small to gain from a GPU
algo_kwargs:
  v_min: -100  # a reward of -1 for ever, at gamma 0.99
  v_max: 0
  n_step: 3
  gamma: 0.99
  hidden_sizes: [64, 64]
  double: true
  train_frequency: 2
