"""The forms in which environments give action masks."""

import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training.envs.actions import DiscreteActions
from rl_training.errors import InputError

VECTOR = spaces.Box(-1, 1, (2,))
FORMS = {"tuple": tuple, "lists": list, "joined": np.concatenate, "rows": np.array}


@pytest.mark.parametrize("form", FORMS)
def test_masks_for_each_entry_allow_their_combinations(form):
    actions, mask = DiscreteActions([3, 3]), FORMS[form]([[1, 0, 1], [0, 1, 0]])
    assert np.flatnonzero(actions.allowed(mask, False)).tolist() == [1, 7]
    for batch in ([mask, mask], np.array([mask, mask])):
        allowed = actions.allowed_batch(batch, np.zeros(2, bool))
        assert allowed.nonzero()[1].tolist() == [1, 7, 1, 7]


def test_a_flat_mask_with_two_readings_is_refused():
    actions = DiscreteActions([2, 2])
    with pytest.raises(InputError, match="could be one for each combination"):
        actions.allowed([1, 0, 1, 1], False)
    with pytest.raises(InputError, match="could be one for each combination"):
        actions.allowed_batch(np.ones((2, 4)), np.zeros(2, bool))
    assert actions.allowed(([1, 0], [1, 1]), False).tolist() == [1, 1, 0, 0]
    assert actions.allowed(([0, 0], [1, 1]), True).all()
    assert DiscreteActions([2, 3]).allowed([1, 0, 0, 0, 0, 1], False).tolist() == [1, 0, 0, 0, 0, 1]


def test_a_mask_key_is_obeyed_if_it_has_a_flag_for_each_action():
    space = spaces.Dict(obs=VECTOR, mask=spaces.MultiBinary(3))
    rl_training.DQNAgent(space, 3, backend="torch").save("agent")
    agent = rl_training.load("agent")
    for action, mask in enumerate(np.eye(3)):
        state = {"obs": [0, 0], "mask": mask}
        assert agent.start(state) == agent.predict(state) == action
    other = rl_training.DQNAgent(space, 4, backend="torch")
    assert other.predict({"obs": [0, 0], "mask": [0, 0, 0]}) in range(4)
