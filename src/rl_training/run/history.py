from rl_training.run.progress import Progress as Progress
