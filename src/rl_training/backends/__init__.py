"""What runs a learner: torch itself, or machine code compiled from what torch would do."""
