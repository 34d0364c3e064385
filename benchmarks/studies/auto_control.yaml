algos: [auto]
envs:
  - benchmarks.control_suite:acrobot-swingup-v0
  - benchmarks.control_suite:finger-turn_hard-v0
  - benchmarks.control_suite:hopper-hop-v0
  - benchmarks.control_suite:walker-run-v0
  - benchmarks.control_suite:cheetah-run-v0
seeds: [0, 1, 2]
base: {total_timesteps: 100_000, eval_interval: 25_000, eval_episodes: 25, device: cpu}
