"""Learners on fixed logs, where what each should arrive at can be worked out."""

import numpy as np
import pytest
import torch

from rl_training import DQNAgent, IQLAgent, TD3BCAgent

ROWS = 512
SMALL = {"hidden_sizes": [32, 32], "learning_rate": 3e-3, "batch_size": 128, "seed": 0}
SMALL |= {"lr_schedule": "linear", "schedule_steps": 1500, "backend": "fused"}


def taught(agent, actions, rewards):
    obs, ends = np.ones((ROWS, 1)), np.ones(ROWS, bool)
    agent.add_transitions(obs, actions, rewards, obs, ends, ~ends)
    agent.update(1500)
    return agent


@pytest.mark.parametrize("alpha", [0, 2.5])
def test_td3_bc_balances_value_against_the_logged_actions(alpha):
    """With Q(a) = 4 + a and logs around 0, the slope is 0 where alpha / (4 + a) = 2 a."""
    actions = np.linspace(-0.8, 0.8, ROWS)
    agent = taught(TD3BCAgent(1, 1, alpha=alpha, **SMALL), actions, 4 + actions)
    assert agent.predict([1])[0] == pytest.approx(np.sqrt(4 + alpha / 2) - 2, abs=0.04)


def test_iql_learns_an_expectile_and_imitates_by_advantage():
    """Of values 0 and 1, equally often, the 0.8 expectile is 0.8."""
    good = np.arange(ROWS) % 2
    agent = taught(IQLAgent(1, 1, expectile=0.8, beta=2, tau=0.05, **SMALL), good - 0.5, good)
    assert agent.networks["value"](torch.zeros(1, 1)).item() == pytest.approx(0.8, abs=0.03)
    assert agent.predict([1])[0] == pytest.approx(0.5 * np.tanh(1), abs=0.03)


def test_a_conservative_learner_keeps_off_an_action_that_was_never_logged():
    actions = np.arange(ROWS) % 2
    plain, careful = (
        taught(DQNAgent(1, 3, conservative=weight, **SMALL), actions, actions - 3)
        for weight in (0, 0.2)
    )
    assert (plain.predict([1]), careful.predict([1])) == (2, 1)
    np.testing.assert_allclose(careful.q_values([1])[:2], [-3, -2], atol=0.08)
