# The Pong run of auto_atari, in bfloat16.
algos: [auto]
envs: [PongNoFrameskip-v4]
seeds: [0]
base:
  total_timesteps: 1_000_000
  stop_return: 20.6
  precision: bfloat16
  num_envs: 16
  eval_interval: 50_000
  eval_episodes: 8
  log_interval: 10_000
