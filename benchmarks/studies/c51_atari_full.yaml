# DI-engine's benchmark in full: configs/c51/{pong,qbert,spaceinvaders}.yaml, 10M steps each.
algos: [c51]
envs: [PongNoFrameskip-v4, QbertNoFrameskip-v4, SpaceInvadersNoFrameskip-v4]
seeds: [0, 1, 2, 3, 4]
