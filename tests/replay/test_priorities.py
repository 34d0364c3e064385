import numpy as np
import pytest

from rl_training import C51Agent, DQNAgent
from rl_training.compiler.scalar.methods import compiled
from rl_training.replay.priorities import FLOOR, PEAK, SUM, Priorities


def filled(losses, capacity=None, alpha=0.5):
    priorities = Priorities(capacity or len(losses), alpha)
    priorities.update(np.arange(len(losses)), np.float32(losses))
    return priorities


def drawn(priorities, points, beta=0.6):
    """A batch for each row of `points`."""
    size = points.shape[1]
    given, rows, weights = np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.float32)
    draw = compiled(priorities.draw, given, rows, weights)
    for given[:] in points:
        draw(beta)
        yield rows.copy(), weights


def test_rows_are_drawn_with_the_stated_probabilities_and_weights():
    rng = np.random.default_rng(0)
    losses = rng.exponential(size=21) ** 2
    priorities, expected = filled(losses, capacity=37), (losses + FLOOR) ** 0.5
    expected /= expected.sum()
    rows = np.concatenate([rows for rows, _ in drawn(priorities, rng.random((25_000, 4)))])
    counts = np.bincount(rows)
    assert ((counts - len(rows) * expected) ** 2 / (len(rows) * expected)).sum() < 45.3  # p = 0.001
    rows, weights = next(drawn(priorities, rng.random((1, 32))))
    ideal = (21 * expected[rows]) ** -0.6
    np.testing.assert_allclose(weights, ideal / ideal.max(), rtol=1e-5)


@pytest.mark.parametrize("capacity", [1, 2, 3, 100, 1025])
def test_millions_of_updates_cause_no_drift_and_no_empty_slot(capacity):
    rng, used = np.random.default_rng(0), max(1, capacity * 2 // 3)
    priorities = filled(np.ones(used), capacity, alpha=1)
    losses = 10 ** rng.uniform(-9, 12, 2_000_000).astype(np.float32)
    compiled(priorities.update, rng.integers(used, size=2_000_000), losses)()
    priorities.update(np.arange(used), np.zeros(used, np.float32))
    assert priorities._tree[1, SUM] == pytest.approx(used * FLOOR, rel=1e-12)
    assert next(drawn(priorities, np.full((1, 1000), np.nextafter(1, 0))))[0].max() == used - 1


def test_new_rows_stop_inheriting_a_huge_priority_once_it_is_gone():
    priorities = filled([1, 4, 1e12], capacity=8)
    priorities.add(3)
    priorities.update(np.array([2]), np.float32([1]))
    priorities.add(4)
    leaves = priorities.state(5)["leaves"]
    np.testing.assert_allclose(leaves[:, SUM], [1, 2, 1, 1e6, 2], rtol=1e-5)
    assert priorities._tree[1, PEAK] == pytest.approx(2)


@pytest.mark.parametrize("kind", [DQNAgent, C51Agent])
def test_importance_weights_reach_the_loss_and_undo_the_bias(kind, backend):
    """One reward in ten is 5, and its large loss has it drawn far more often than that."""
    rewards, ones, values = 5.0 * (np.arange(100) % 10 == 0), np.ones((100, 1)), []
    for beta in (0, 1):
        settings = {"prioritized": True, "priority_alpha": 0.5, "priority_beta": beta}
        if kind is C51Agent:  # with an atom at 0, the cross-entropy of the other rewards can vanish
            settings |= {"v_min": -10, "v_max": 10}
        agent = kind(1, 1, seed=0, backend=backend, device="cpu", learning_rate=3e-3, **settings)
        agent.add_transitions(ones, np.zeros(100), rewards, ones, ones, ones)
        agent.update(400)
        values.append(agent.q_values([1])[0])
    assert values[0] > 1
    assert values[1] == pytest.approx(0.5, abs=0.1)


def test_beta_is_annealed_to_one():
    settings = DQNAgent(1, 2, prioritized=True, priority_beta=0.5, schedule_steps=100).settings
    assert [settings.beta_at(step) for step in (0, 50, 100, 900)] == [0.5, 0.75, 1, 1]
