algo: rainbow
env_id: CartPole-v1
total_timesteps: 120_000
device: cpu  # these networks are too small to gain from a GPU
eval_interval: 2_000
eval_episodes: 30
stop_return: 500  # every evaluation episode lasts to the time limit
algo_kwargs:
  v_min: 0
  v_max: 100  # a reward of 1 for ever, at gamma 0.99
  train_frequency: 2
