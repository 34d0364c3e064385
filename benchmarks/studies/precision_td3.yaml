# Plain TD3 in both precisions, at the sizes of workload D.
variants:
  float32: {precision: float32}
  bfloat16: {precision: bfloat16}
envs:
  HalfCheetah-v5: {algo: td3}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
tuned: false
base:
  total_timesteps: 100_000
  eval_interval: 20_000
  device: cpu
  algo_kwargs:
    hidden_sizes: [256, 256]
    batch_size: 256
    learning_rate: 3e-4
    learning_starts: 10_000
