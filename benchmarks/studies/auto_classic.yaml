# Each run stops at its first evaluation that reaches the task's threshold.
algos: [auto]
envs:
  CartPole-v1: {stop_return: 475, eval_interval: 5_000}
  Acrobot-v1: {stop_return: -100, eval_interval: 10_000}
  MountainCar-v0: {stop_return: -110, eval_interval: 10_000}
  LunarLander-v3: {stop_return: 200, eval_interval: 20_000}
  Pendulum-v1: {stop_return: -200, total_timesteps: 15_000, eval_interval: 1_500}
  MountainCarContinuous-v0: {stop_return: 90, total_timesteps: 100_000, eval_interval: 10_000}
base: {total_timesteps: 300_000, eval_episodes: 30, device: cpu}
