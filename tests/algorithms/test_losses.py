import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from rl_training.algorithms import (
    c51_loss,
    categorical_critic_loss,
    dqn_loss,
    project_distribution,
    qr_dqn_loss,
    td3_loss,
)
from rl_training.algorithms.actor_critic import toward_mean
from rl_training.algorithms.sac import sample
from rl_training.backends.batches import batches_for
from rl_training.backends.eager import TorchBackend
from rl_training.errors import InputError
from rl_training.experiment.registry import get_algorithm_spec
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sampler import Sampler

SUPPORT = tensor([-1.0, 0.0, 1.0])


def test_dqn_loss_by_hand():
    loss = dqn_loss(tensor([1.0, 5.0]), tensor([2.0, 2.0]), tensor([0.5, 0.0]), tensor([4.0, 9.0]))
    assert loss.tolist() == [9, 9]


def test_td3_loss_uses_the_lower_target_critic():
    q, next_q = tensor([[1.0, 0.0], [2.0, 0.0]]), tensor([[4.0, 9.0], [6.0, 2.0]])
    assert td3_loss(q, tensor([1.0, 0.0]), tensor([0.5, 1.0]), next_q).tolist() == [5, 8]


def test_categorical_critics_follow_the_target_with_the_lower_mean():
    logits = tensor([[[0.5, 0.25, 0.25]], [[0.25, 0.5, 0.25]]]).log()
    next_probs = tensor([[[0.0, 0.0, 1.0]], [[1.0, 0.0, 0.0]]])
    loss = categorical_critic_loss(logits, tensor([0.0]), tensor([1.0]), next_probs, SUPPORT)
    assert loss.item() == pytest.approx(np.log(2) + np.log(4))


@pytest.mark.parametrize(("pessimism", "expected"), [(1, [4, 2]), (0.5, [4.5, 4]), (0, [5, 6])])
def test_pessimism_puts_the_minimum_between_the_lower_critic_and_the_mean(pessimism, expected):
    assert toward_mean(tensor([[4.0, 10.0], [6.0, 2.0]]), pessimism).amin(0).tolist() == expected


@pytest.mark.parametrize("max_std", [0.01, 0.1])
def test_max_std_bounds_sacs_noise(max_std):
    spec = get_algorithm_spec("sac")
    learner = spec.learner_class()(spec.settings(hidden_sizes=[5], max_std=max_std), 3, 2)
    obs = torch.linspace(-3, 3, 60).view(20, 3)
    greedy, noisy = (learner.outputs(obs, noise, None)[0] for noise in (None, torch.ones(20, 2)))
    assert 0.3 * max_std < (noisy.atanh() - greedy.atanh()).max() < max_std


def test_weight_norm_keeps_hidden_weights_at_norm_1_and_leaves_the_output_layer_free():
    spec = get_algorithm_spec("dqn")
    settings = spec.settings(hidden_sizes=[5, 4], layer_norm=True, weight_norm=True)
    q = spec.learner_class()(settings.replace(learning_rate=0.3), 3, 2).q
    before = q.params.clone()
    q.descend(q.online(torch.ones(1, 3)).sum(), 1)
    *hidden, last = (p.detach().norm(dim=1) for p in q.parameters if p.ndim == 2)
    np.testing.assert_allclose(torch.cat(hidden), np.ones(9), atol=1e-6)
    assert (last - 1).abs().max() > 0.01
    assert not torch.equal(q.params, before)


@pytest.mark.parametrize(("kappa", "expected"), [(0, 0.4375 + 0.5625), (1, 0.328125 + 0.3125)])
def test_qr_dqn_loss_by_hand(kappa, expected):
    # The targets are 0.5 and 3. Quantile 1/4 errs by 0.5 and 3, and quantile 3/4 by -1.5 and 1.
    quantiles, next_quantiles = tensor([[0.0, 2.0]]), tensor([[-1.0, 4.0]])
    loss = qr_dqn_loss(quantiles, tensor([1.0]), tensor([0.5]), next_quantiles, kappa)
    assert loss.item() == pytest.approx(expected)


def test_sacs_log_density_is_that_of_a_squashed_gaussian():
    mean, log_std, noise = torch.randn(
        3, 50, 2, generator=torch.Generator().manual_seed(0)
    ).double()
    actions, log_probs = sample((mean, log_std - 1), noise)
    normal = torch.distributions.Normal(mean, (log_std - 1).exp())
    squashed = torch.distributions.TransformedDistribution(
        normal, torch.distributions.TanhTransform()
    )
    np.testing.assert_allclose(log_probs, squashed.log_prob(actions).sum(1), atol=1e-6)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.2, 0.3, 0.5]),  # every atom lands on an atom
        (1, 1, [0, 0.2, 0.8]),
        (0, 0.5, [0.1, 0.65, 0.25]),
        (0.25, 0, [0, 0.75, 0.25]),
        (1, 0, [0, 0, 1]),
        (50, 1, [0, 0, 1]),
        (-50, 1, [1, 0, 0]),
    ],
)
def test_projection_by_hand(reward, discount, expected):
    probs = tensor([[0.2, 0.3, 0.5]])
    projected = project_distribution(
        probs, tensor([reward * 1.0]), tensor([discount * 1.0]), SUPPORT
    )
    np.testing.assert_allclose(projected[0], expected, atol=1e-6)


@given(
    st.integers(2, 12),
    st.floats(-20, 20),
    st.floats(0.1, 30),
    st.floats(-40, 40) | st.integers(-5, 5),
    st.floats(0, 1),
)
def test_projection_matches_its_definition(n_atom, v_min, width, reward, discount):
    support, dz = np.linspace(v_min, v_min + width, n_atom, retstep=True)
    probs = np.random.default_rng(n_atom).dirichlet(np.ones(n_atom))
    expected = np.zeros(n_atom)
    for atom, mass in zip(support, probs, strict=True):
        moved = np.clip(reward + discount * atom, support[0], support[-1])
        expected += mass * np.maximum(0, 1 - abs(moved - support) / dz)
    arguments = (probs[None], [reward], [discount], support)
    projected = project_distribution(*(tensor(a, dtype=torch.float64) for a in arguments))
    np.testing.assert_allclose(projected[0], expected, atol=1e-9)
    assert projected.sum() == pytest.approx(1)


def test_projection_refuses_shapes_that_would_broadcast():
    with pytest.raises(InputError, match=r"\(2, 1\)"):
        project_distribution(torch.ones(2, 3), torch.ones(2, 1), torch.ones(2), SUPPORT)


def test_c51_loss_survives_a_probability_that_underflows():
    logits = tensor([[0.0, 0.0, -500.0]], requires_grad=True)
    loss = c51_loss(logits, tensor([1.0]), tensor([0.0]), torch.full((1, 3), 1 / 3), SUPPORT)
    loss.backward()
    assert loss.item() == pytest.approx(500 + np.log(2))
    np.testing.assert_allclose(logits.grad[0], [0.5, 0.5, -1], atol=1e-6)


def test_an_update_never_reads_from_its_device(algo):
    """Tensors on the meta device have no values, so reading one back would raise."""
    spec = get_algorithm_spec(algo)
    settings = spec.settings(hidden_sizes=[4], batch_size=3, max_grad_norm=1, prioritized=False)
    learner = spec.learner_class()(settings, 2, 2, device="meta")
    sizes = (3, learner.noise_size, learner.layer_noise_size)
    batches = batches_for(
        learner, Sampler(AgentReplay(settings, learner.obs, 2), *sizes), None, False
    )
    stepped = set()
    for name, part in learner.trainables.items():
        part.step = lambda *args, name=name, step=part.step: (step(*args), stepped.add(name))
    for learner.updates in (1, 2):
        TorchBackend(learner, 1).update(batches)(learner.updates)
    assert stepped == set(learner.trainables)
    assert learner.stats.is_meta


def test_descend_is_torchs_adam_with_clipping():
    spec = get_algorithm_spec("dqn")
    settings = spec.settings(hidden_sizes=[5], max_grad_norm=0.1)
    ours, theirs = (spec.learner_class()(settings, 3, 2).q for _ in "ab")
    optimizer = torch.optim.Adam(theirs.online.parameters(), lr=settings.learning_rate)
    for step in range(1, 6):
        obs = torch.full((1, 3), float(step))
        ours.descend(ours.online(obs).square().sum(), step)
        optimizer.zero_grad()
        theirs.online(obs).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.online.parameters(), 0.1)
        optimizer.step()
    np.testing.assert_allclose(ours.params, theirs.params, atol=1e-6)
