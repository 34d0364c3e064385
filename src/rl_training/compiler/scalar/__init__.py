"""Compiling plain Python loops over NumPy arrays."""
