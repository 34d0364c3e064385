"""The public home of the registry of algorithms."""
