# A tenth of the published steps, on one seed.
algos: [c51]
envs:
  QbertNoFrameskip-v4: {config: ../../configs/c51/qbert_cpu.yaml}
  SpaceInvadersNoFrameskip-v4: {config: ../../configs/c51/spaceinvaders_cpu.yaml}
seeds: [0]
