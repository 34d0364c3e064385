"""The CPU fast path: whole updates in compiled code, over flat float32 buffers. Private.

Activations are stored a feature per row and a sample per column. Every loss is then plain
arithmetic on vectors of samples, and a layer with one output wastes no vector lanes.
"""
