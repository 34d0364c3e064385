# DI-engine's benchmark in full: 10M steps a run.
algos: [c51]
envs:
  PongNoFrameskip-v4: {config: ../../configs/c51/pong.yaml}
  QbertNoFrameskip-v4: {config: ../../configs/c51/qbert.yaml}
  SpaceInvadersNoFrameskip-v4: {config: ../../configs/c51/spaceinvaders.yaml}
seeds: [0, 1, 2, 3, 4]
