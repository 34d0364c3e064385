"""The support of a categorical value distribution, which can follow the returns seen so far."""

import numpy as np
import torch
from torch import Tensor

from rl_training.algorithms.learner import AnySettings, Learner
from rl_training.config.settings import Atoms

_HEADROOM = 0.25  # of the range, at each end: a policy can be worth more than any episode so far


def support_for(atoms: Atoms, return_range: Tensor) -> Tensor:
    """The atoms, in the environment's units."""
    lowest, highest = return_range.unbind()
    margin = torch.where(highest > lowest, _HEADROOM * (highest - lowest), 1.0)
    low = lowest - margin if atoms.v_min == "auto" else torch.full_like(margin, atoms.v_min)
    high = highest + margin if atoms.v_max == "auto" else torch.full_like(margin, atoms.v_max)
    if atoms.v_min == "auto":  # the other end may be fixed beyond every return
        low = low.minimum(high - margin.maximum(_HEADROOM * high.abs()))
    elif atoms.v_max == "auto":
        high = high.maximum(low + margin.maximum(_HEADROOM * low.abs()))
    places = torch.arange(atoms.n_atom, device=return_range.device) / (atoms.n_atom - 1)
    return low + (high - low) * places


class CategoricalLearner(Learner[AnySettings]):
    """Keeps `support` in the learner's units, once `build` has called `use_atoms`."""

    _moving_atoms: Atoms | None = None

    def use_atoms(self, atoms: Atoms) -> None:
        self.distributional = True
        if atoms.follows_returns():
            self._moving_atoms, support = atoms, support_for(atoms, torch.zeros(2))
        else:
            ends = float(atoms.v_min), float(atoms.v_max)
            support = torch.from_numpy(np.linspace(*ends, atoms.n_atom, dtype=np.float32))
        can_move = self._moving_atoms is not None or self.reward_scale is not None
        self.support = self.variable("support", support) if can_move else support.to(self.device)

    def follow_returns(self, return_range: Tensor) -> None:
        super().follow_returns(return_range)
        if self._moving_atoms is not None and self.support is not None:
            self.support.copy_(self.scaled(support_for(self._moving_atoms, return_range)))

    def scale_rewards(self, scale: float) -> None:
        """The support stays where it is in the environment's units."""
        if self.support is not None and self.reward_scale is not None:
            self.support.mul_(scale / self.reward_scale.item())
        super().scale_rewards(scale)
