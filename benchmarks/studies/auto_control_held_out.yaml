algos: [auto]
envs:
  - benchmarks.control_suite:quadruped-run-v0
  - benchmarks.control_suite:fish-swim-v0
  - benchmarks.control_suite:cartpole-swingup_sparse-v0
  - benchmarks.control_suite:humanoid-walk-v0
seeds: [0, 1, 2]
base: {total_timesteps: 100_000, eval_interval: 25_000, eval_episodes: 25, device: cpu}
