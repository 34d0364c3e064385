# Needs the mujoco extra: pip install ".[mujoco]"
algo: td3
env_id: HalfCheetah-v5
total_timesteps: 1_000_000
eval_interval: 10_000
algo_kwargs:
  hidden_sizes: [256, 256]
  batch_size: 256
  learning_rate: 1e-3
  learning_starts: 10_000
