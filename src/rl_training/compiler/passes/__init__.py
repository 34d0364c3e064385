"""From a recording to scheduled kernels."""
