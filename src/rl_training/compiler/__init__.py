"""The `fused` backend: a compiler from a learner's own PyTorch code to machine code.

`plan.py` lists the passes in order, and docs/architecture.md explains them.
"""
