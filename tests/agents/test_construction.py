import inspect

import numpy as np
import pytest

from rl_training import C51Agent, DQNAgent, TD3Agent
from rl_training.errors import ConfigError


def test_td3_agents_arguments_keep_their_order_and_defaults():
    arguments = inspect.signature(TD3Agent).parameters.values()
    assert [(p.name, p.default) for p in arguments][2:-1] == [
        *[("policy_net_architecture", (256, 256)), ("q_net_architecture", (256, 256))],
        *[("actor_lr", 1e-4), ("critic_lr", 1e-3), ("discount", 0.99), ("tau", 0.005)],
        *[("update_frequency", 1), ("buffer_size", 1_000_000), ("mini_batch_size", 256)],
        *[("update_start_size", 256), ("action_low", None), ("action_high", None)],
        *[("noise_std", 0.1), ("policy_delay", 2), ("target_noise_std", 0.2)],
        *[("target_noise_clip", 0.5), ("device", None), ("seed", None), ("backend", "auto")],
        *[("precision", "auto"), ("threads", None), ("autoreset", "next_step")],
    ]


def test_td3_agent_takes_either_name_of_a_setting():
    settings = TD3Agent(3, 1, gamma=0.5, hidden_sizes=[7], learning_rate=0.02, n_step=4).settings
    assert (settings.gamma, settings.n_step) == (0.5, 4)
    assert settings.hidden_sizes == settings.critic_hidden_sizes == (7,)
    assert settings.actor_lr == settings.critic_lr == 0.02


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: TD3Agent(3, 1, discount=0.99, gamma=0.9), "gamma and discount name the same"),
        (lambda: TD3Agent(3, 1, (256, 256), hidden_sizes=[8]), "name the same"),
        (lambda: TD3Agent(3, 1, discount=2), "^discount: 2.* at most 1"),
        (lambda: TD3Agent(3, 1, action_high=np.inf), "finite"),
        (lambda: TD3Agent(3, 2, action_low=[0, 1], action_high=1), "below"),
        (lambda: TD3Agent(3, 2, action_low=[0, 0, 0]), "action_low has shape"),
        (lambda: TD3Agent(0, 1), "state_dim"),
        (lambda: TD3Agent(3, 1, n_steps=3), "Did you mean 'n_step'"),
        (lambda: TD3Agent(3, 1, n_step=3, n_step_start=3), "must be above n_step"),
        (lambda: DQNAgent(3, 2, n_step_interval=9), "n_step_start is not set"),
        (lambda: DQNAgent(3, 2, n_step_start=4, recurrent="gru"), "a recurrent agent's targets"),
        (lambda: TD3Agent(3, 1, buffer_size=10**13), r"needs 400,000\.0 GB"),
        (lambda: DQNAgent(3, 2, hidden_sizes=[10**7] * 2), "network .* GB"),
        (lambda: DQNAgent(3, 2, batch_size=10**13), "batch .* GB"),
        (lambda: DQNAgent(3, 2, v_min=0), "belongs to C51"),
        (lambda: DQNAgent(3, 2, exploration_fraction=0.1), "exploration_steps"),
        (lambda: DQNAgent(3, 2, autoreset="same"), "Did you mean 'same_step'"),
        (lambda: C51Agent(3, 2, device="cuda:99"), "not available"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()
