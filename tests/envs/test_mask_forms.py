"""The forms in which environments give action masks."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

import rl_training
from rl_training.errors import InputError
from rl_training.spaces.plain_actions import DiscreteActions
from tests.envs.test_vector import several
from tests.tasks import Sampler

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


def test_a_mask_key_with_a_flag_for_each_action_is_obeyed_only_if_asked():
    space = spaces.Dict(obs=VECTOR, mask=spaces.MultiBinary(3))
    with pytest.raises(InputError, match="obey_mask to true or false"):
        rl_training.DQNAgent(space, 3)
    rl_training.DQNAgent(space, 3, backend="torch", obey_mask=True).save("agent")
    agent = rl_training.load("agent")
    for action, mask in enumerate(np.eye(3)):
        state = {"obs": [0, 0], "mask": mask}
        assert agent.start(state) == agent.predict(state) == action
    for actions, keys in ((3, {"obey_mask": False}), (4, {})):
        other = rl_training.DQNAgent(space, actions, backend="torch", **keys)
        assert other.predict({"obs": [0, 0], "mask": [0, 0, 0]}) in range(actions)
    with pytest.raises(InputError, match="obey_mask needs"):
        rl_training.DQNAgent(space, 4, obey_mask=True)


@pytest.mark.parametrize("mode", list(AutoresetMode)[:2], ids=lambda mode: mode.name)
def test_masks_in_a_list_of_infos_are_obeyed(small, mode):
    copies = several(lambda: Sampler(VECTOR, masked=True), mode)  # each checks its actions
    model = small(env=lambda: DictInfoToList(copies()), backend="torch")
    assert model.learn(60).metrics["total_steps"] == 60
    assert model.agent.replay.masked
