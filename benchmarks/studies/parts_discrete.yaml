# `auto` with one part at a time taken out.
variants:
  All parts:
  No observation scaling: {algo_kwargs: {normalize_obs: false}}
  No layer norm: {algo_kwargs: {layer_norm: false}}
  Constant learning rate: {algo_kwargs: {lr_schedule: constant}}
  1-step targets: {algo_kwargs: {n_step: 1}}
  New noise each step: {algo_kwargs: {noise_repeat: 1}}
  Not double: {algo_kwargs: {double: false}}
  Not dueling: {algo_kwargs: {dueling: false}}
envs:
  CartPole-v1: {total_timesteps: 40_000, eval_interval: 4_000}
  MountainCar-v0: {total_timesteps: 40_000, eval_interval: 4_000}
  LunarLander-v3: {total_timesteps: 100_000, eval_interval: 10_000}
seeds: [10, 11, 12]
base: {algo: auto, eval_episodes: 5, device: cpu}
