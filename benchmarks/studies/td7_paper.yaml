# TD7 at its defaults, which are the paper's.
algos: [td7]
envs: [HalfCheetah-v5]
seeds: [0]
base: {total_timesteps: 75_000, eval_interval: 12_500, device: cpu}
