# One C51 recipe for every game.
algos: [auto]
envs:
  PongNoFrameskip-v4: {total_timesteps: 1_000_000, eval_interval: 100_000}
  BreakoutNoFrameskip-v4: {total_timesteps: 2_500_000}
  QbertNoFrameskip-v4:
  SpaceInvadersNoFrameskip-v4: {total_timesteps: 3_000_000}
seeds: [0, 1]
base: {total_timesteps: 4_000_000, num_envs: 16, eval_interval: 250_000, log_interval: 10_000}
