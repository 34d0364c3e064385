import os

import numpy as np
import pytest

import rl_training
from rl_training import Auto
from rl_training.errors import ConfigError, InputError
from tests.helpers import same_run, stored
from tests.tasks import Ring

SCALED = {"normalize_obs": True, "normalize_reward": True}
STATES = np.random.default_rng(0).normal(size=(20, 3))


@pytest.mark.parametrize("algo", ["c51", "sac", "td7"])
def test_it_starts_at_step_0_with_the_earlier_policy_and_then_needs_no_file(small, algo):
    earlier = small(algo, SCALED)
    earlier.learn()
    earlier.agent.save("agent")
    whole, parted = (small(algo, SCALED | {"gamma": 0.9}, init_from="agent", seed=3) for _ in "ab")
    assert (whole.total_steps, whole.agent.updates, len(whole.agent.replay)) == (0, 0, 0)
    ask = "q_values" if algo == "c51" else "predict"
    if algo != "td7":  # whose newest embedder takes the place of the fixed one
        np.testing.assert_array_equal(getattr(whole, ask)(STATES), getattr(earlier, ask)(STATES))
    os.remove("agent")
    assert same_run(
        rl_training.load(parted.learn(40).run_dir).learn().run_dir, whole.learn().run_dir
    )


@pytest.mark.parametrize("averaging", [0, 30])
def test_it_starts_from_averaged_weights(small, averaging):
    earlier = small("dqn", {"weight_averaging": 30})
    earlier.learn()
    earlier.agent.save("agent")
    later = small("dqn", {"weight_averaging": averaging}, init_from="agent")
    np.testing.assert_array_equal(later.q_values(STATES), earlier.q_values(STATES))


@pytest.mark.parametrize(("algo", "keys"), [("td3", {"noise_std": 0}), ("dqn", {"epsilon_end": 0})])
def test_it_takes_no_random_warm_up_steps(small, algo, keys):
    model = small(algo, keys | {"n_step": 1}, init_from=small(algo).learn().run_dir)
    model.learn(19)
    rows = stored(model.agent)
    taken = model.agent.actions.decode_batch(rows["actions"])
    np.testing.assert_allclose(taken, model.predict(rows["obs"]), atol=1e-5)


@pytest.mark.parametrize(
    ("algo", "changes", "named"),
    [
        ("c51", {"algo_kwargs": {"hidden_sizes": [5]}}, r"hidden_sizes \[9, 7\], not \[5\]"),
        ("c51", {"algo_kwargs": {"v_max": 20}}, "v_max auto, not 20.0"),
        ("c51", {"env": Ring}, r"observations .*\[3\].*, not .*\[4\]"),
        ("dqn", {}, "q.head.layers.2.weight of shape"),
        ("sac", {}, "actions"),
    ],
)
def test_a_difference_is_named(small, algo, changes, named):
    with pytest.raises(ConfigError, match=named):
        small(algo, init_from=small("c51").save("earlier"), **changes)


def test_a_missing_file_is_named(small):
    with pytest.raises(InputError, match="nowhere"):
        small(init_from="nowhere")


def test_auto_takes_the_earlier_networks_as_they_are(small):
    earlier = small("td3")
    model = Auto(env_id="Drift-v0", env_kwargs={"continuous": True}, init_from=earlier.save("file"))
    np.testing.assert_array_equal(model.predict(STATES), earlier.predict(STATES))
