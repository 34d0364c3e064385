"""Many runs at once: studies and tuning, on this machine or on a Ray cluster."""
