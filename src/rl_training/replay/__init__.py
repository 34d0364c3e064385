"""Stored experience, and the ways of sampling it."""
