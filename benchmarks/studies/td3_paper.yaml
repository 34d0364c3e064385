# TD3 with the settings of Fujimoto et al. (2018). The others are td3's defaults already.
algos: [td3]
envs:
  HalfCheetah-v5: {algo_kwargs: {learning_starts: 10_000}}
  Hopper-v5: {algo_kwargs: {learning_starts: 1_000}}
seeds: [0, 1, 2]
tuned: false
base:
  total_timesteps: 300_000
  device: cpu
  eval_interval: 5_000
  log_interval: 5_000
  algo_kwargs:
    hidden_sizes: [400, 300]
    batch_size: 100
    learning_rate: 1e-3
