# Needs the box2d extra: pip install ".[box2d]"
algo: rainbow
env_id: LunarLander-v3
total_timesteps: 300_000
device: cpu  # these networks are too small to gain from a GPU
eval_interval: 10_000
eval_episodes: 20
stop_return: 250
algo_kwargs:
  v_min: -400  # the worst early crashes
  v_max: 240
  n_atom: 81
  hidden_sizes: [128, 128]
  learning_rate: 5e-4
  train_frequency: 2
  target_update_interval: 500
