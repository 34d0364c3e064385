algos: [auto]
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
seeds: [0, 1]
base: {total_timesteps: 300_000, eval_interval: 50_000, device: cpu}
