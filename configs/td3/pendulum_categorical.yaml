algo: td3
env_id: Pendulum-v1
total_timesteps: 20_000
device: cpu  # these networks are too small to gain from a GPU
eval_interval: 2_000
eval_episodes: 20
algo_kwargs:
  gamma: 0.98
  n_step: 2
  hidden_sizes: [64, 64]
  batch_size: 128
  buffer_capacity: 100_000
  learning_rate: 2e-3
  tau: 0.01
  noise_std: 0.2
  critic: categorical
  v_min: -600  # the lowest discounted returns are about -550
  v_max: 0
  n_atom: 101
  layer_norm: true
