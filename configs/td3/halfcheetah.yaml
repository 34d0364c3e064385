# Small networks with learned embeddings, for one CPU core. Needs: pip install ".[mujoco]"
algo: td3
env_id: HalfCheetah-v5
total_timesteps: 300_000
eval_interval: 10_000
log_interval: 5_000
algo_kwargs:
  hidden_sizes: [128, 128, 128]
  critic_hidden_sizes: [128, 128]
  critic_activation: elu
  embedding_size: 128
  normalize_obs: true
  batch_size: 128
  learning_rate: 6e-4
  lr_schedule: linear
  tau: 0.01
  learning_starts: 5_000
