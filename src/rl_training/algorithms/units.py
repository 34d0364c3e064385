"""From the range of the returns seen so far to a reward scale and a categorical support."""

import torch
from torch import Tensor

from rl_training.config.settings import Atoms

LARGEST_RETURN = 5.0  # in the learner's units
HEADROOM = 0.25  # of the range, at each end: a policy can be worth more than any episode so far


def reward_scale(return_range: Tensor) -> Tensor:
    largest = return_range.abs().max()
    return torch.where(largest > 0, LARGEST_RETURN / largest, 1.0)


def support(atoms: Atoms, return_range: Tensor) -> Tensor:
    """The atoms, in the environment's units."""
    lowest, highest = return_range.unbind()
    margin = torch.where(highest > lowest, HEADROOM * (highest - lowest), 1.0)
    low = lowest - margin if atoms.v_min == "auto" else torch.full_like(margin, atoms.v_min)
    high = highest + margin if atoms.v_max == "auto" else torch.full_like(margin, atoms.v_max)
    if atoms.v_min == "auto":  # the other end may be fixed beyond every return
        low = low.minimum(high - margin.maximum(HEADROOM * high.abs()))
    elif atoms.v_max == "auto":
        high = high.maximum(low + margin.maximum(HEADROOM * low.abs()))
    places = torch.arange(atoms.n_atom, device=return_range.device) / (atoms.n_atom - 1)
    return low + (high - low) * places
