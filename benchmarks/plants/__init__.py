"""Small plants in SI units that are hard for a learner, each with a classical controller."""
