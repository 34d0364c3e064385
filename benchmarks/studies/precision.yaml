# The same runs in both precisions. TD3 starts from its shipped config, with learned embeddings.
variants:
  float32: {precision: float32}
  bfloat16: {precision: bfloat16}
envs:
  HalfCheetah-v5: {algo: td3}
  Walker2d-v5: {algo: sac}
seeds: [0, 1, 2]
base:
  total_timesteps: 100_000
  eval_interval: 20_000
  device: cpu
  algo_kwargs:
    hidden_sizes: [256, 256]
    batch_size: 256
    learning_rate: 3e-4
    learning_starts: 10_000
