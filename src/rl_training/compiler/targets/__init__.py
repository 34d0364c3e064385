"""What code is written for, and in which language."""
