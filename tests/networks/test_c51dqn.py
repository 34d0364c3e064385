import pytest
import torch

from rl_training.errors import InputError
from rl_training.networks import C51DQN


@pytest.mark.parametrize("obs_shape", [4, (4,), (4, 84, 84), (1, 36, 50)])
def test_values_are_the_means_of_the_distributions(obs_shape):
    network = C51DQN(obs_shape, 3, (8, 8, 16), v_min=0, v_max=4, n_atom=5)
    out = network(torch.rand(2, *([obs_shape] if isinstance(obs_shape, int) else obs_shape)))
    assert out["distribution"].shape == (2, 3, 5)
    torch.testing.assert_close(out["distribution"].sum(-1), torch.ones(2, 3))
    torch.testing.assert_close(out["logit"], out["distribution"] @ torch.arange(5.0))


def test_uint8_pixels_are_scaled():
    network, pixels = C51DQN((1, 40, 40), 2), torch.full((1, 1, 40, 40), 255, dtype=torch.uint8)
    torch.testing.assert_close(network(pixels), network(torch.ones(1, 1, 40, 40)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"obs_shape": (84, 84, 4)}, "channels"), ({"v_min": 10}, "v_min"), ({"n_atom": 1}, "n_atom")],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        C51DQN(**{"obs_shape": 4, "action_shape": 2} | arguments)
