"""From the bare environment's readings to its commands."""
