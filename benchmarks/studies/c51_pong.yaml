variants:
  c51: {config: ../../configs/c51/pong_cpu.yaml}
envs: [PongNoFrameskip-v4]
seeds: [0, 1, 2]
