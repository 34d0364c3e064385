algo: auto
env_id: rl_training.envs.fmu:Fmu-v0
env_kwargs:
  path: reactor.fmu
  inputs: [heating, cooler]
  outputs: [reactor, jacket]
  step_size: 10
  episode_steps: 200
  start_values: {start_temperature: [325, 340], feed: [0.9, 1.1]}
  reward: {product: 1, cooler: -0.2}
  info: [too_hot]
limits: {too_hot: 0}
max_action_change: {heating: 2000}
total_timesteps: 20_000
eval_interval: 2_000
