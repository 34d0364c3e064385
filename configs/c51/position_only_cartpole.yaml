# CartPole without its velocities, which takes memory. Needs: pip install ".[popgym]"
algo: c51
env_id: popgym-PositionOnlyCartPoleEasy-v0
total_timesteps: 200_000
num_envs: 8
eval_episodes: 20
stop_return: 0.99
algo_kwargs:
  recurrent: gru
  sequence_length: 8
  burn_in: 4
  v_min: 0
  v_max: 0.5  # a reward of 1/200 for ever, at gamma 0.99
  n_step: 3
  double: true
  batch_size: 32
  learning_rate: 2e-3
  train_frequency: 8
  target_update_interval: 400
  exploration_steps: 20_000
