from rl_training.run.spec import resolve as resolve
