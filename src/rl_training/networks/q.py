"""The action-value network: an encoder, an optional recurrent core and a head."""

from torch import Tensor, nn

from rl_training.config.groups import QHead
from rl_training.config.settings import Memory
from rl_training.networks.encoders import Encoder, Inputs
from rl_training.networks.mlp import mlp_for
from rl_training.networks.recurrent import Recurrent
from rl_training.spaces.layout import ObsLayout


class QNetwork(nn.Module):
    """Observations to values (B, actions), or with `atoms` to logits (B, actions, atoms).

    A dueling head (Wang et al., 2016) has one more row of outputs, the state's value, and adds to
    it each action's advantage over their mean.
    """

    def __init__(self, settings: QHead, obs: ObsLayout, actions: int, atoms: int = 0) -> None:
        super().__init__()
        self._atoms, self._rows, self._dueling = atoms, actions + settings.dueling, settings.dueling
        self.encoder = Encoder(obs, settings.encoder, settings.encoder_width)
        sizes, self.core = [self.encoder.size, *settings.hidden_sizes], None
        if isinstance(settings, Memory) and settings.recurrent:
            self.core = Recurrent(settings.recurrent, self.encoder.size, settings.hidden_sizes)
            sizes = [sizes[-1]] * (3 if settings.residual else 2)
        sizes = self._before_head(settings, sizes)
        noisy_layers = min(2, len(sizes)) if settings.noisy else 0
        self.head = mlp_for(settings, [*sizes, self._rows * max(1, atoms)], noisy_layers)

    def _before_head(self, settings: QHead, sizes: list[int]) -> list[int]:
        """Make the layers that come before the head, and return the sizes that are left to it."""
        return sizes

    def features(self, obs: Inputs, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What the head sees, for (B, ...) or (T, B, ...), and the memory afterwards."""
        x = self.encoder(obs)
        return (x, None) if self.core is None else self.core.remembering(x, memory)

    def values(self, features: Tensor, noise: Tensor | None = None) -> Tensor:
        out = self.head(features, noise).unflatten(-1, (self._rows, -1))
        if self._dueling:
            advantages = out[..., :-1, :]
            out = out[..., -1:, :] + advantages - advantages.mean(-2, keepdim=True)
        return out if self._atoms else out.squeeze(-1)

    def forward(self, obs: Inputs, noise: Tensor | None = None, *levels: Tensor) -> Tensor:
        """A recurrent network starts from an empty memory."""
        return self.values(self.features(obs, None)[0], noise, *levels)
