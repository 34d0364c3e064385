import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import DDPGAgent, DQNAgent, QRDQNAgent, SACAgent, TD3Agent
from rl_training.compiler.scalar.methods import compiled
from rl_training.errors import CheckpointError, ConfigError
from rl_training.spaces.layout import ObsLayout
from rl_training.spaces.normalizer import Normalizer
from tests.helpers import is_continuous, parameters, stored, stored_arrays
from tests.tasks import Drift, Sampler

SWITCHES = {"normalize_obs": True, "layer_norm": True, "lr_schedule": "linear"}


def test_the_figures_are_those_of_every_observation_stored(small):
    model = small(algo_kwargs={"normalize_obs": True, "n_step": 1, "buffer_capacity": 200})
    model.learn()
    seen, (shift, scale) = stored(model.agent)["obs"], model.agent.normalizer.scaling
    np.testing.assert_allclose(shift, seen.mean(0), atol=1e-6)
    np.testing.assert_allclose(1 / scale, seen.std(0), rtol=1e-5)


def test_tails_widen_a_variance_by_a_third_of_the_kurtosis_up_to_100():
    rng = np.random.default_rng(0)
    steps = np.arange(1_000)
    columns = [rng.uniform(size=1_000), rng.exponential(size=1_000), steps % 100 == 7, steps == 7]
    seen = np.float32(np.transpose(columns) * [1, 1e-6, 1e6, 1] + [5, 0, -3e6, 0])
    normalizer = Normalizer(ObsLayout(features=4), tails=True)
    for row in seen:
        normalizer.add(row)
    compiled(normalizer.refresh)()
    deviations = np.float64(seen) - np.float64(seen).mean(0)
    variance = (deviations**2).mean(0)
    kurtosis = (deviations[:, 1] ** 4).mean() / variance[1] ** 2
    widening = [1, kurtosis / 3, (1 / (0.01 * 0.99) - 3) / 3, 100]  # the third is a Bernoulli's
    np.testing.assert_allclose(normalizer.scaling[1], (variance * widening) ** -0.5, rtol=1e-5)


def test_a_run_scales_by_the_tails_of_what_it_stored(small):
    keys = {"normalize_tails": True, "n_step": 1, "buffer_capacity": 200}
    skewed = spaces.Box(0, np.inf, (3,))
    model = small("dqn", keys | {"normalize_obs": True}, env=lambda: Sampler(skewed))
    model.learn()
    seen = stored(model.agent)["obs"]
    squares = (seen - seen.mean(0)) ** 2
    expected = (squares**2).sum(0) / squares.sum(0) / 3
    np.testing.assert_allclose(model.agent.normalizer.scaling[1], expected**-0.5, rtol=1e-5)
    with pytest.raises(ConfigError, match="normalize_obs is false"):
        small("dqn", keys)


def test_units_make_no_difference(small, algo, backend):
    def trained(factor, offset):
        def env():
            raw = Drift(is_continuous(algo))
            return gym.wrappers.TransformObservation(raw, lambda o: o * factor + offset, None)

        kwargs = {"normalize_obs": True, "learning_starts": 50}
        model = small(algo, kwargs, env=env, backend=backend, eval_interval=0)
        model.learn(50 + is_continuous(algo) * 6)
        return (model.predict if is_continuous(algo) else model.q_values)(
            np.eye(3) * factor + offset
        )

    np.testing.assert_allclose(trained(1, 0), trained(1024, 300), atol=2e-3)


def test_evaluation_leaves_the_figures_alone_and_they_are_saved(small, algo, backend):
    whole, parted = (small(algo, SWITCHES, backend=backend) for _ in "ab")
    expected = whole.learn()
    parted.learn(40)
    best = rl_training.load(parted._run.state.location.folder.best)
    assert best.evaluate(seed=1) == parted.evaluate(seed=1)
    result = rl_training.load(parted.save("file")).learn(120)
    assert stored_arrays(result.checkpoint_path) == stored_arrays(expected.checkpoint_path)


def test_images_are_left_as_they_are(small):
    image = spaces.Box(0, 255, (5, 5, 1), np.uint8)
    mixed = spaces.Dict(image=image, speed=spaces.Box(100, 101, (2,)))
    model = small("dqn", {"normalize_obs": True}, env=lambda: Sampler(mixed))
    model.learn()
    np.testing.assert_allclose(model.agent.normalizer.scaling[0], [100.5] * 2, atol=0.1)
    with pytest.raises(ConfigError, match="only images"):
        small("dqn", {"normalize_obs": True}, env=lambda: Sampler(image))


def test_the_learning_rate_falls_in_a_line_and_then_stays(small, backend):
    kwargs = {"lr_schedule": "linear", "learning_rate": 1e-3, "lr_final_fraction": 0.2}
    model, rates = small("dqn", kwargs, backend=backend), []
    for total in (60, 120, 160):
        model.learn(total)
        rates.append(model.agent.executor.learner.q.learning_rate.item())
    assert rates == pytest.approx([6e-4, 2e-4, 2e-4])


def test_a_rate_of_zero_changes_nothing(small, backend):
    kwargs = {"lr_schedule": "linear", "lr_final_fraction": 0, "schedule_steps": 5}
    model = small("sac", kwargs, backend=backend)
    before = parameters(model)
    assert model.learn().metrics["updates"] > 0
    assert parameters(model) == before


@pytest.mark.parametrize("kind", [DQNAgent, QRDQNAgent, DDPGAgent, SACAgent])
def test_step_wise_agents_come_back_as_their_own_class(kind):
    small = {"hidden_sizes": [4], "batch_size": 4, "learning_starts": 3, "buffer_capacity": 50}
    agent = kind(3, 2, seed=0, device="cpu", **small, **SWITCHES)
    agent.start([0, 1, 2])
    for step in range(9):
        agent.step(0.1, [step, 1, -step])
    agent.save("file")
    loaded = rl_training.load("file")
    assert (type(loaded), loaded.updates) == (kind, 7)
    np.testing.assert_array_equal(loaded.step(0, [1, 1, 1]), agent.step(0, [1, 1, 1]))
    with pytest.raises(CheckpointError, match="this one is td3"):
        TD3Agent(3, 2, (4,), (4,), buffer_size=50).load("file")


@pytest.mark.parametrize(
    ("algo", "kwargs", "cause"),
    [
        ("ddpg", {"policy_delay": 2}, "belongs to SAC, TD3"),
        ("sac", {"noise_std": 0.1}, "belongs to DDPG, TD3"),
        ("td3", {"v_max": 3}, "critic is scalar"),
        ("dqn", {"lr_final_fraction": 0}, "lr_schedule is constant"),
        ("dqn", {"layer_norm": True, "hidden_sizes": []}, "no hidden layers"),
    ],
)
def test_keys_without_an_effect_are_refused(small, algo, kwargs, cause):
    with pytest.raises(ConfigError, match=cause):
        small(algo, kwargs)
