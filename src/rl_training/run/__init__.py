"""The one training loop, with evaluation, callbacks and the run folder. Private."""
