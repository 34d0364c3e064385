variants:
  td3: {config: ../../configs/td3/halfcheetah.yaml}
envs: [HalfCheetah-v5]
seeds: [0, 1, 2]
base: {device: cpu}
