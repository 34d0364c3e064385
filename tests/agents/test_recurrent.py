import numpy as np
import pytest
import torch

from rl_training import DQNAgent
from tests.algorithms.test_true_values import learned
from tests.tasks import Cue, Ring

CUES = np.float32([[[-1, 0], [1, 0]], *[[[0, t / 3]] * 2 for t in (1, 2, 3)]])  # (time, cue, 2)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"recurrent": "gru"}),
        ("dqn", {"recurrent": "lstm", "sequence_length": 4, "double": True}),
        ("rainbow", {"recurrent": "lstm"}),
    ],
)
def test_a_cue_is_remembered_in_evaluation_and_in_predict(algo, settings):
    model = learned(algo, "auto", Cue, 1000, 3, batch_size=16, train_frequency=2, **settings)
    assert model.evaluate(num_episodes=20)["eval_return_mean"] == 1
    for order in ([0, 1], [1, 0]):
        for t, obs in enumerate(CUES[:-1]):
            model.predict(obs[order], episode_start=t == 0)
        np.testing.assert_allclose(model.q_values(CUES[-1]), np.eye(2)[order], atol=0.15)
        assert model.predict(CUES[-1]).tolist() == order


def test_without_memory_the_cue_is_lost():
    assert learned("dqn", "auto", Cue, 1000).evaluate(num_episodes=100)["eval_return_mean"] < 0.7


@pytest.mark.parametrize("limit", [None, 5])
def test_values_from_sequences_are_the_true_ones(limit):
    settings = {
        "recurrent": "gru",
        "sequence_length": 3,
        "burn_in": 1,
        "n_step": 3,
        "batch_size": 24,
    }
    model = learned("dqn", "auto", lambda: Ring(limit=limit), 800, 2, **settings)
    expected = Ring(limit=limit).true_values(0.7)
    np.testing.assert_allclose(model.q_values(np.eye(4)), np.tile(expected[:, None], 2), atol=0.08)


@pytest.mark.parametrize("logged", [False, True])
def test_each_environment_has_its_own_memory_and_replay_stores_it(logged):
    agent = DQNAgent(
        2, 2, recurrent="lstm", train_frequency=None, autoreset="same_step", device="cpu"
    )
    obs, no = np.random.default_rng(0).normal(size=(6, 2, 2)).astype(np.float32), [False, False]
    ends = [[t == 3, False] for t in range(6)]
    if logged:
        agent.add_transitions(
            obs[:5, 0], [0] * 5, [0] * 5, obs[1:, 0], [e[0] for e in ends[1:]], [0] * 5
        )
    else:
        agent.start_batch(obs[0])
        for t in range(1, 6):
            agent.predict(obs[t] * 9)  # has a memory of its own
            agent.step_batch([0, 0], obs[t], ends[t], truncated=no)

    def memory_after(sequence):
        return (
            agent.networks["q"].features(torch.from_numpy(sequence[:, None]), None)[1][0].detach()
        )

    stored = agent.replay.links.memory[: len(agent.replay)].reshape(5, -1, 128)
    np.testing.assert_allclose(stored[2, 0], memory_after(obs[:2, 0]), atol=1e-6)
    assert not stored[[0, 3], 0].any()
    np.testing.assert_allclose(stored[4, 0], memory_after(obs[3:4, 0]), atol=1e-6)
    if not logged:
        np.testing.assert_allclose(stored[4, 1], memory_after(obs[:4, 1]), atol=1e-6)


@pytest.mark.parametrize("burn_in", [0, 2])
def test_a_sequence_starts_from_stored_memory_which_burn_in_refreshes(burn_in):
    """Only the last step of the episode is left to learn from, and the network has changed."""
    settings = {"sequence_length": 2, "burn_in": burn_in, "prioritized": True, "batch_size": 1}
    agent = DQNAgent(2, 1, recurrent="gru", seed=0, device="cpu", **settings)
    obs = 3 * CUES[:, 0]
    agent.add_transitions(obs[:3], [0] * 3, [0] * 3, obs[1:], [0, 0, 1], [0] * 3)
    agent.replay.priorities.update(np.arange(3), np.float32([0, 0, 1e30]))
    agent.reset_nets_and_opts()
    network, steps = agent.networks["q"], torch.from_numpy(obs[:3, None])
    stored = torch.from_numpy(agent.replay.links.memory[2:3])
    stale, fresh = (
        network.values(network.features(*inputs)[0])[-1].item()
        for inputs in ((steps[2:], stored), (steps, None))
    )
    assert stale != pytest.approx(fresh, abs=1e-4)
    assert agent.update()["q_mean"] == pytest.approx(fresh if burn_in else stale, abs=1e-6)


def test_episode_start_clears_only_its_rows():
    agent = DQNAgent(2, 2, recurrent="gru")
    agent.predict(CUES[0])
    agent.predict(CUES[1], episode_start=[True, False])
    mixed = agent.q_values(CUES[2])
    agent.predict(CUES[1], episode_start=True)
    assert np.isclose(mixed, agent.q_values(CUES[2])).all(axis=1).tolist() == [True, False]
