# One C51 recipe for every game. Only the budgets differ.
algos: [auto]
envs:
  PongNoFrameskip-v4: {total_timesteps: 1_000_000, eval_interval: 50_000, stop_return: 20.6}
  BreakoutNoFrameskip-v4:
  QbertNoFrameskip-v4: {total_timesteps: 3_500_000}
  SpaceInvadersNoFrameskip-v4: {total_timesteps: 3_500_000}
seeds: [0, 1]
base:
  total_timesteps: 2_500_000
  num_envs: 16
  eval_interval: 100_000
  eval_episodes: 8
  log_interval: 10_000
