"""Logged steps, read from files and written to them."""
