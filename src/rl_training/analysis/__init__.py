"""Looking at environments and finished runs. Private."""
