"""What logs alone show: how their controller acts, and how another policy would do."""
