from rl_training.run.loop import CHECKPOINT_SECONDS as CHECKPOINT_SECONDS
