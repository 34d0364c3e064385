"""Runs a function again and again, compiled and on torch, with new inputs each time."""

import torch

from rl_training.compiler import CompiledFunction, Counter, RefusedError
from rl_training.compiler.torch_state import seeded


class Updater:
    """`update(self)` reads `x` and `at`, which are new each time, and leaves results in `kept`."""

    def __init__(self, update, build=None):
        self.update, self.updates, self.refusal = update, 0, None
        self.x, self.at = torch.zeros(6, 4), torch.zeros((), dtype=torch.int64)
        self.kept = torch.zeros(4, 4)
        with seeded(0):
            self.built = build and build()

    def _once(self):
        self.update(self)

    def run(self, count, compiled, between=None):
        """`between(self)` is called before each update."""
        function = CompiledFunction(self._once, counter=Counter(self, "updates"))
        generator = torch.Generator().manual_seed(1)
        for _ in range(count):
            self.x.normal_(generator=generator)
            self.at.random_(4, generator=generator)
            self.updates += 1
            if between:
                between(self)
            if compiled and not self.refusal:
                try:
                    function.call(self.updates)
                except RefusedError as refused:
                    self.refusal = str(refused)
            else:
                with seeded(self.updates):
                    self._once()
        return self


def refusal_of(update, build=None, between=None, count=12):
    """Why it is not compiled, or None. Either way it must end as it does on torch."""
    ours, theirs = (Updater(update, build).run(count, on, between) for on in (True, False))
    assert theirs.kept.any()
    torch.testing.assert_close(ours.kept, theirs.kept, rtol=1e-4, atol=1e-5)
    return ours.refusal
