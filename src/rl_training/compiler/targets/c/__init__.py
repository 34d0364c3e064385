"""Kernels as portable C99."""
