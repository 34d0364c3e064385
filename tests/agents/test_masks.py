import numpy as np
import pytest
from gymnasium import spaces

from rl_training import DQN, C51Agent, DQNAgent, TD3Agent
from rl_training.backends.batches import batches_for
from rl_training.errors import InputError
from rl_training.replay import sampler as replay
from tests.tasks import Sampler

VECTOR = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("where", ["info", "obs"])
@pytest.mark.parametrize(
    "settings", [{}, {"exploration": "multinomial"}, {"noisy": True}, {"recurrent": "gru"}]
)
def test_a_run_never_takes_a_masked_action(where, settings):
    space = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(3)) if where == "obs" else VECTOR
    settings = {"learning_starts": 60, "batch_size": 4, **settings}
    model = DQN(env=lambda: Sampler(space, masked=where), num_envs=2, algo_kwargs=settings)
    assert model.learn(160).metrics["eval_episodes"] == 10  # the environment checks each action


@pytest.mark.parametrize("kind", [DQNAgent, C51Agent])
@pytest.mark.parametrize(
    "settings", [{"backend": "fused"}, {"backend": "torch", "double": True}, {"recurrent": "gru"}]
)
def test_the_target_leaves_out_masked_actions(kind, settings):
    """In state 1 the actions pay 1 and 5, but coming from state 0 the second is forbidden."""
    fixed = {"gamma": 0.5, "target_update_interval": 20, "learning_rate": 1e-2, "batch_size": 16}
    agent = kind(
        2, 2, seed=0, device="cpu", train_frequency=None, hidden_sizes=[16], **fixed, **settings
    )
    first, second = np.eye(2)
    for action, reward in enumerate([1, 5]):
        agent.start(second)
        agent.end(reward, applied_action=action)
        agent.start(first)
        agent.step(0, second, applied_action=action, action_mask=[1, 0])
        agent.end(1, applied_action=0)
    agent.update(300)
    np.testing.assert_allclose(agent.q_values(first), 0.5, atol=0.1)


def test_every_way_in_stores_the_mask_of_the_next_state():
    agent, one, no = (
        DQNAgent(1, 30, n_step=2, autoreset="same_step"),
        np.eye(30, dtype=int),
        [False],
    )
    assert agent.start([0], action_mask=one[1]) == 1
    assert agent.step(0, [0], action_mask=one[29]) == 29
    assert agent.start_batch([[0]], action_mask=one[[3]]) == [3]  # truncates the episode before
    reset = {"action_mask": one[[5]], "final_states": [[0]], "final_action_mask": one[[4]]}
    assert agent.step_batch([0], [[0]], no, truncated=[True], **reset) == [5]
    agent.truncate_batch([0], [[0]], action_mask=one[[6]])
    agent.add_transitions([[0]], [0], [0], [[0]], no, no, action_mask=one[[7]])
    sampler = replay.Sampler(agent.replay, 4)
    sampler.indices[:] = range(4)
    batch = batches_for(agent.executor.learner, sampler, None, fixed_shapes=False).batch()
    np.testing.assert_array_equal(batch.next_allowed, one[[29, 4, 6, 7]])
    assert agent.predict([[0], [0]], deterministic=False, action_mask=one[[8, 9]]).tolist() == [
        8,
        9,
    ]


def test_exploring_is_uniform_over_the_allowed_actions():
    actions = DQNAgent(1, 4, seed=0).start_batch(
        np.zeros((4000, 1)), action_mask=[[1, 0, 0, 1]] * 4000
    )
    np.testing.assert_allclose(np.bincount(actions) / 4000, [0.5, 0, 0, 0.5], atol=0.03)


def test_a_multi_discrete_mask_has_a_part_for_each_entry():
    model = DQN(env=lambda: Sampler(VECTOR, spaces.MultiDiscrete([2, 3], start=[5, -1])))
    assert model.predict([0, 0], action_mask=([0, 1], [1, 0, 0])).tolist() == [6, -1]
    masks = ([[0, 1], [1, 0]], [[1, 0, 0], [0, 0, 1]])
    assert model.predict(np.zeros((2, 2)), action_mask=masks).tolist() == [[6, -1], [5, 1]]


def test_bad_masks_are_refused_but_an_ended_episode_may_allow_nothing():
    agent = DQNAgent(1, 2)
    agent.start([0])
    for mask, cause in (([0, 0], "no action"), ([1, 0, 1], "shape"), ([2, 0], "true or false")):
        with pytest.raises(InputError, match=cause):
            agent.step(0, [0], action_mask=mask)
    agent.step(0, [0], done=True, action_mask=[0, 0])
    assert agent.total_steps == 1
    with pytest.raises(InputError, match="discrete"):
        TD3Agent(1, 1).start([0], action_mask=[1])
