base:
  algo: dqn
  env_id: CartPole-v1
  total_timesteps: 20_000
  eval_episodes: 5
space:
  algo_kwargs.learning_rate: {low: 1e-4, high: 1e-2, log: true}
  algo_kwargs.n_step: {low: 1, high: 8}
  algo_kwargs.hidden_sizes: [[32], [64, 64]]
  algo_kwargs.exploration_steps: {low: 1_000, high: 20_000, log: true}
trials: 20
seeds: [0, 1]
