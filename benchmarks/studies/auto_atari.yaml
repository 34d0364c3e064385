# One C51 recipe for every game. Only the budgets differ. A run stops early at DI-engine's score.
algos: [auto]
envs:
  PongNoFrameskip-v4: {total_timesteps: 1_000_000, stop_return: 20.6}
  BreakoutNoFrameskip-v4: {total_timesteps: 2_500_000}
  QbertNoFrameskip-v4: {stop_return: 20_006}
  SpaceInvadersNoFrameskip-v4: {stop_return: 2_766}
seeds: [0, 1]
base:
  total_timesteps: 3_500_000
  num_envs: 16
  eval_interval: 50_000
  eval_episodes: 8
  log_interval: 10_000
