algo: qr_dqn
env_id: CartPole-v1
total_timesteps: 120_000
device: cpu  # these networks are too small to gain from a GPU
eval_interval: 2_000
eval_episodes: 30
stop_return: 500  # every evaluation episode lasts to the time limit
algo_kwargs:
  n_quantiles: 16
  n_step: 3
  double: true
  train_frequency: 2
