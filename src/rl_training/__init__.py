"""Off-policy deep reinforcement learning that is fast on a CPU and resumes bit for bit."""

import lazy_loader

__version__ = "0.2.0"
# The names are in __init__.pyi. Each is imported on first use, because torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
