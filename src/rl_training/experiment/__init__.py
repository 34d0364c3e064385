"""The algorithms that are registered, and runs of them by name."""
