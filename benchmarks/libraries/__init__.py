"""A `train(workload, env, threads)` for each library. It runs until the stopwatch exits."""
