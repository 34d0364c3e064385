# Do n-step returns, distributions and Rainbow's extensions help? Every variant gets the same
# network, steps and updates.
algos:
  dqn:
  n_step_dqn:
  c51:
    envs: &supports  # a reward of 1 or of -1 for ever, at gamma 0.99
      CartPole-v1: {algo_kwargs: {v_min: 0, v_max: 100}}
      Acrobot-v1: {algo_kwargs: {v_min: -100, v_max: 0}}
  rainbow:
    envs: *supports
envs: [CartPole-v1, Acrobot-v1]
seeds: [0, 1, 2, 3, 4]
tuned: false
base:
  total_timesteps: 50_000
  device: cpu
  eval_interval: 2_500
  eval_episodes: 5
  algo_kwargs:
    train_frequency: 2
