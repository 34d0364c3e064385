"""Each built-in learner, compiled, against itself on torch."""

import numpy as np
import pytest
import torch

from rl_training.backends.acting import ActingArrays, Forward
from rl_training.backends.batches import batches_for
from rl_training.backends.eager import TorchBackend
from rl_training.backends.fused import FusedBackend
from rl_training.compiler.scalar.methods import compiled
from rl_training.experiment.registry import get_algorithm_spec
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sampler import Sampler
from rl_training.spaces.layout import Image, ObsLayout
from rl_training.spaces.normalizer import Normalizer
from tests.helpers import ALGORITHMS

# observation size, hidden sizes, actions, batch size, shards
SHAPES = [
    (4, (64, 64), 2, 64, 1),
    (5, (37, 19), 3, 23, 1),
    (1, (1,), 1, 1, 1),
    (17, (), 4, 100, 2),
    (33, (16, 130, 7), 7, 131, 3),
    (3, (8,), 26, 5, 4),
]
VARIANTS = [
    ("dqn", {}),
    ("dqn", {"double": True, "max_grad_norm": 0.05}),
    ("n_step_dqn", {"max_grad_norm": None}),
    ("c51", {"n_atom": 51, "v_min": -2, "v_max": 3}),
    ("c51", {"n_atom": 2, "double": True, "max_grad_norm": 0.05}),
    ("c51", {"n_atom": 7, "double": True, "v_min": 0, "v_max": 1}),
    ("td3", {"tau": 0.3}),
    ("td3", {"policy_delay": 1, "critic_hidden_sizes": (11, 5), "max_grad_norm": 0.05}),
    ("td3", {"policy_delay": 3, "target_noise_std": 2, "target_noise_clip": 1.5, "actor_lr": 3e-3}),
    ("rainbow", {"n_atom": 11}),
    ("td3", {"prioritized": True}),
    ("dqn", {"dueling": True, "prioritized": True}),
    ("dqn", {"noisy": True, "double": True}),
    ("c51", {"noisy": True, "n_atom": 5}),
    ("c51", {"dueling": True, "n_atom": 3}),
    ("dqn", {"noisy": True, "dueling": True}),
    ("qr_dqn", {"n_quantiles": 7, "kappa": 0.3, "double": True, "prioritized": True}),
    ("qr_dqn", {"n_quantiles": 1, "noisy": True, "dueling": True}),
    ("qr_dqn", {"n_quantiles": 5, "kappa": 0, "lr_schedule": "linear"}),
    ("rainbow", {"n_atom": 5, "layer_norm": True, "normalize_obs": True}),
    ("td3", {"layer_norm": True, "critic_hidden_sizes": (9, 21), "normalize_obs": True}),
    ("td3", {"critic": "categorical", "n_atom": 9, "v_min": -2, "prioritized": True}),
    ("ddpg", {"critic": "categorical", "n_atom": 2, "layer_norm": True}),
    ("sac", {"policy_delay": 2, "prioritized": True, "target_entropy": 5, "max_grad_norm": 0.05}),
    ("sac", {"critic": "categorical", "learn_temperature": False, "initial_temperature": 0.2}),
    ("sac", {"lr_schedule": "linear", "pessimism": 0.3, "max_std": 0.5}),
    ("sac", {"critic": "categorical", "pessimism": 0, "layer_norm": True, "weight_norm": True}),
    ("td3", {"embedding_size": 19, "critic_activation": "elu", "prioritized": True, "tau": 0.3}),
    ("sac", {"embedding_size": 16, "critic": "categorical", "n_atom": 5, "policy_delay": 2}),
    ("ddpg", {"critic_activation": "elu", "layer_norm": True}),
    *[(algo, {}) for algo in ALGORITHMS],
]


def observations(layout, count, rng):
    images = [rng.integers(256, size=(count, *i.shape), dtype=np.uint8) for i in layout.images]
    return layout.join(rng.normal(size=(count, layout.features)).astype(np.float32), images)


def transition(replay, pair, action, allowed, reward: float, terminated: bool, discount: float):
    replay.put(pair[0], action, reward, pair[1], allowed, terminated, discount)


def twins(algo, kwargs, shape):
    obs_size, hidden_sizes, actions, batch_size, shards = shape
    layout = obs_size if isinstance(obs_size, ObsLayout) else ObsLayout(obs_size)
    spec, rng = get_algorithm_spec(algo), np.random.default_rng(0)
    sizes = {"hidden_sizes": hidden_sizes, "batch_size": batch_size, "buffer_capacity": 200}
    if kwargs.get("layer_norm") and min(hidden_sizes, default=0) < 3:  # nothing to normalise
        sizes["hidden_sizes"] = (5,)
    if algo == "iqn" and not hidden_sizes:  # its levels join the first layer
        sizes["hidden_sizes"] = (5,)
    if algo == "td7":  # among 256 x 131 inputs of abs, rounding changes the sign of one
        sizes["embedding_size"] = 19
    settings = spec.settings(**sizes, **kwargs)
    normalizer = Normalizer(layout) if settings.normalize_obs else None
    replay = AgentReplay(settings, layout, actions, seed=1)
    replay.open()
    replay.reserve(400)
    replay.masked, pair = not settings.continuous, layout.zeros(2)
    action = np.zeros(actions if settings.continuous else 1, np.float32)
    allowed = np.ones(0 if settings.continuous else actions, bool)

    put = compiled(transition, replay, pair, action, allowed)
    for row in range(200):
        action[:] = rng.uniform(-1, 1, actions) if settings.continuous else rng.integers(actions)
        pair[:] = observations(layout, 2, rng)
        if normalizer:
            features, *images = layout.split(pair[:1])  # narrowed, so that some are clipped
            normalizer.add(layout.join(0.2 * features + 0.5, images)[0])
            normalizer.refresh()
        some = (rng.random(actions) < 0.5) | (np.arange(actions) == row % actions)
        allowed[:] = True if settings.continuous or row % 2 else some
        reward = rng.normal()
        put(reward, rng.random() < 0.2, rng.uniform(0.5, 1))
    if settings.prioritized:
        replay.priorities.update(np.arange(200), rng.random(200, np.float32))
    fused, reference = (spec.learner_class()(settings, layout, actions, seed=3) for _ in "ab")
    for learner in (fused, reference):  # so that mixing up a network and its target shows
        for part in learner.trainables.values():
            for view in part.views(part.target_params).values():
                view += 0.1 * torch.randn(view.shape, generator=torch.Generator().manual_seed(5))
    sampler = Sampler(replay, batch_size, fused.noise_size, fused.layer_noise_size)
    scaling, updates = normalizer and normalizer.scaling, []
    for learner, backend in (
        (fused, FusedBackend(fused, shards)),
        (reference, TorchBackend(reference, 1)),
    ):
        batches = batches_for(learner, sampler, scaling, backend.fixed_shapes)
        updates.append((learner, batches, backend.update(batches)))

    def step(number):
        sampler.sample(beta=0.7)
        losses = []
        for learner, batches, update in updates:
            learner.updates = number
            for part in learner.trainables.values():
                part.scale_rate(1 - 0.1 * number * (settings.lr_schedule == "linear"))
            batches.gather()
            update(number)
            losses.append(sampler.losses.copy())
        if settings.prioritized:
            np.testing.assert_allclose(*losses, rtol=1e-3, atol=1e-5)
            assert batch_size == 1 or algo == "td7" or sampler.weights.min() < 1
            sampler.reprioritize()

    return fused, reference, step


# The variants take the shapes in turn, and one algorithm of each family takes all.
CASES = [(*variant, SHAPES[number % len(SHAPES)]) for number, variant in enumerate(VARIANTS)]
CASES += [(algo, {"prioritized": True}, shape) for algo in ("c51", "sac") for shape in SHAPES]


@pytest.mark.parametrize(("algo", "kwargs", "shape"), CASES, ids=str)
def test_gradients_and_parameters_match_autograd(algo, kwargs, shape):
    fused, reference, step = twins(algo, kwargs, shape)
    for number in range(1, 7):
        step(number)
        np.testing.assert_allclose(fused.stats, reference.stats, rtol=1e-4, atol=1e-5)
        for name, part in reference.trainables.items():
            # The two tanh may differ by 2 units in the last place, and its slope 1 - tanh ** 2
            # then by 2.4e-7, however small that slope is. A single sample does not average it.
            floor = 4e-7 if name == "actor" and shape[3] == 1 else 1e-7
            tolerance = 1e-4 * float(part.grads.abs().max()) + floor
            np.testing.assert_allclose(fused.trainables[name].grads, part.grads, atol=tolerance)
    for name, part in reference.trainables.items():
        assert part.first_moment.any() or kwargs.get("learn_temperature") is False
        for role, expected in part.buffers().items():
            found = fused.trainables[name].buffers()[role]
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-5, err_msg=role)
    assert_acting_matches(fused, shape[2], rows=[1, 3, 21][len(str(kwargs)) % 3], threads=shape[4])


def assert_acting_matches(learner, actions, rows, threads):
    for noise in (None, learner.acting_noise(np.random.default_rng(1), rows)):
        outputs = []
        for backend in (TorchBackend(learner, 1), FusedBackend(learner, threads)):
            arrays = ActingArrays(learner, actions, rows)
            act = backend.outputs(Forward(learner, arrays, None, noise))
            act(None)
            arrays.obs[:] = observations(learner.obs, rows, np.random.default_rng(2))
            act(None)
            outputs.append(arrays.outputs)
        np.testing.assert_allclose(outputs[1], outputs[0], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("algo", "kwargs", "shape"),
    [
        ("dqn", {}, (ObsLayout(0, (Image((4, 84, 84)),)), (32,), 3, 8, 1)),
        ("dqn", {"double": True}, (ObsLayout(3, (Image((3, 7, 11)),)), (9,), 3, 37, 2)),
        ("dqn", {"encoder": "wide"}, (ObsLayout(0, (Image((1, 36, 45)),)), (), 2, 3, 1)),
        ("rainbow", {"n_atom": 5}, (ObsLayout(0, (Image((1, 3, 3)),)), (8,), 2, 19, 1)),
        ("c51", {"encoder": "small"}, (ObsLayout(1, (Image((2, 33, 52)),)), (8, 8), 2, 33, 3)),
        ("dqn", {"encoder": "motion"}, (ObsLayout(0, (Image((4, 38, 45), 2),)), (8,), 2, 5, 2)),
    ],
    ids=str,
)
def test_convolutions_match_torch(algo, kwargs, shape):
    # Adam's first steps are +-lr whatever a gradient's size, so a small rate keeps rounding small.
    test_gradients_and_parameters_match_autograd(algo, kwargs | {"learning_rate": 1e-5}, shape)


def test_extreme_logits_give_a_finite_loss():
    fused, reference, step = twins("c51", {}, SHAPES[0])
    for learner in (fused, reference):
        learner.q.params *= 20
    step(1)
    assert 100 < fused.stats[0] < np.inf
    np.testing.assert_allclose(fused.stats, reference.stats, rtol=1e-3)
