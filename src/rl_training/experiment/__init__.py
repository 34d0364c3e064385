"""Where the registry was first released. It lives in `rl_training.algorithms.registry`."""
