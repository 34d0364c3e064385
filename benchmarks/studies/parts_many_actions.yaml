# `auto` with one part at a time put back as it is for few actions.
variants:
  All parts:
  3-step targets: {algo_kwargs: {n_step: 3}}
  Slow targets: {algo_kwargs: {tau: 0.01}}
  Noise kept for several steps: {algo_kwargs: {noise_repeat: 100}}
  No scaling of tails: {algo_kwargs: {normalize_tails: false}}
  ReLU critics: {algo_kwargs: {critic_activation: relu}}
  No embeddings: {algo_kwargs: {embedding_size: 0}}
envs:
  HalfCheetah-v5: {total_timesteps: 40_000, eval_interval: 4_000}
  Ant-v5: {total_timesteps: 100_000, eval_interval: 10_000}
seeds: [10]
base: {algo: auto, eval_episodes: 3, device: cpu}
