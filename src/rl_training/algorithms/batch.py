"""What a learner is given for one update."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_training.errors import ConfigError
from rl_training.networks.encoders import Inputs


class Info(dict[str, Tensor]):
    """The values of `info` that replay keeps, by key."""

    def __missing__(self, key: str) -> Tensor:
        raise ConfigError(
            f"The learner reads info[{key!r}], but algo_kwargs.info_fields is {list(self)}. "
            f"Add {key!r} to it.",
            ("algo_kwargs", "info_fields"),
        )


class Window(NamedTuple):
    """T consecutive single steps of one episode, for each of a batch's B samples.

    Step 0 is the sample's own. If fewer than T steps follow, because the episode ended or is still
    running, the last is repeated with `valid` 0. `discounts[-1]` is 0 only if it terminated.

    Attributes:
        obs: `(T, B, ...)`.
        actions: `(T, B)`, or `(T, B, action size)`.
        rewards: `(T, B)`, each step's own.
        next_obs: `(T, B, ...)`.
        discounts: `(T, B)`: `gamma`, or 0 where the episode terminated.
        valid: `(T, B)`: 1 for a real step, and 0 for a repeat. Multiply losses by it.
        info: `(T, B)` or `(T, B, size)` for each key of `info_fields`, each step's own.
    """

    obs: Inputs
    actions: Tensor
    rewards: Tensor
    next_obs: Inputs
    discounts: Tensor
    valid: Tensor
    info: Mapping[str, Tensor]


class SequenceBatch(NamedTuple):
    """The sequences that a recurrent network is unrolled over. Their steps are the samples."""

    obs: Inputs  # (T, sequences, ...), with the observation after the last step
    memory: Tensor  # (sequences, memory size): as it was stored, before the first observation
    burn_in: Inputs | None  # (burn-in, sequences, ...): the steps before those
    burned: Tensor  # (sequences,): which sequences have such steps
    burn_in_memory: Tensor | None
    positions: Tensor  # (B,): where each sample's observation is among the T * sequences
    next_positions: Tensor

    def unrolled(self, network: Callable[[Inputs, Tensor | None], tuple[Tensor, Any]]) -> Tensor:
        """What `network(obs, memory)` gives at every step, (T * sequences, features)."""
        memory = self.memory
        if self.burn_in is not None:
            with torch.no_grad():  # refreshes the stored memory, which an older network made
                refreshed = network(self.burn_in, self.burn_in_memory)[1]
                memory = torch.where(self.burned[:, None], refreshed, memory)
        return network(self.obs, memory)[0].flatten(0, 1)


class Batch(NamedTuple):
    """B transitions from replay, as tensors on the learner's device. The learner may change them.

    A transition spans up to `n_step` steps, and fewer at the end of an episode.

    Attributes:
        obs: `(B, features)`, or a list of those and each image. Empty if there are `sequences`.
        actions: `(B,)` from 0 to A - 1, or `(B, action size)` in [-1, 1].
        rewards: `(B,)`: the discounted sum over the transition's steps, less any priced costs.
        next_obs: The observation after its last step.
        next_allowed: `(B, A)`: the actions that `next_obs` allows, or None if there are no masks.
        discounts: `(B,)`: `gamma` to the power of its steps, or 0 where the episode terminated.
        weights: `(B,)`: importance weights. The loss is the mean of these times the samples'.
        noise: `(B, noise_size)` standard normal numbers.
        layer_noise: For the noisy layers of a network, and for those of its target.
        sequences: What a recurrent network is unrolled over, or None.
        info: `(B,)` or `(B, size)` for each key of `info_fields`. Like `rewards`, each is a
            discounted sum, so `info["cost"] + discounts * next_value` is a target for any
            `n_step`. It is never scaled.
        window: Each sample's next `window_length` steps, or None if the learner sets no length.
        replay_size: The number of transitions in replay, as a 0-d tensor.
    """

    obs: Inputs
    actions: Tensor
    rewards: Tensor
    next_obs: Inputs
    next_allowed: Tensor | None
    discounts: Tensor
    weights: Tensor
    noise: Tensor
    layer_noise: tuple[Tensor | None, ...]
    sequences: SequenceBatch | None = None
    info: Mapping[str, Tensor] = Info()
    window: Window | None = None
    replay_size: Tensor | None = None
