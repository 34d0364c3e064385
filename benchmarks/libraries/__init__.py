"""A `train(workload, watch, threads)` for each library. It runs until the stopwatch exits."""
