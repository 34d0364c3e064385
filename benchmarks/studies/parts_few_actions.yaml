# `auto` with one part at a time taken out.
variants:
  All parts:
  No observation scaling: {algo_kwargs: {normalize_obs: false}}
  No layer norm: {algo_kwargs: {layer_norm: false}}
  Constant learning rate: {algo_kwargs: {lr_schedule: constant}}
  1-step targets: {algo_kwargs: {n_step: 1}}
  New noise each step: {algo_kwargs: {noise_repeat: 1}}
  Scalar critics: {algo_kwargs: {critic: scalar}}
  Temperature from 1: {algo_kwargs: {initial_temperature: 1}}
envs:
  Pendulum-v1: {total_timesteps: 5_000, eval_interval: 500}
  MountainCarContinuous-v0:  # with the random steps that a budget of 100,000 would give
    {total_timesteps: 15_000, eval_interval: 1_500, algo_kwargs: {learning_starts: 5_000}}
  Hopper-v5: {total_timesteps: 50_000, eval_interval: 5_000}
seeds: [10, 11, 12]
base: {algo: auto, eval_episodes: 5, device: cpu}
