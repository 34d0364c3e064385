algos: [td3]
envs:
  HalfCheetah-v5: {config: ../../configs/td3/halfcheetah.yaml}
  Hopper-v5: {config: ../../configs/td3/hopper.yaml}
seeds: [0, 1, 2]
base: {device: cpu}
