import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from benchmarks.plants.controllers import TUNING_SEEDS, mean_cost, tuned
from benchmarks.plants.models import PLANTS, DeadTime, WrongWay


class Constant:
    def __init__(self, action):
        self.action = action

    def reset(self):
        pass

    def __call__(self, obs):
        return self.action


@pytest.mark.filterwarnings("ignore::UserWarning")  # the checker's advice against SI units
@pytest.mark.parametrize("name", PLANTS)
def test_a_draw_decides_the_plant_and_its_controller_beats_any_constant_action(name):
    plant, space = PLANTS[name](2), PLANTS[name](2).action_space
    check_env(plant, skip_render_check=True)
    actions = range(space.n) if hasattr(space, "n") else np.linspace(space.low, space.high, 5)
    costs = [mean_cost(plant, Constant(action), TUNING_SEEDS[:3]) for action in actions]
    assert mean_cost(PLANTS[name](2), Constant(actions[1]), TUNING_SEEDS[:3]) == costs[1]
    assert mean_cost(PLANTS[name](4), Constant(actions[1]), TUNING_SEEDS[:3]) != costs[1]
    controller = tuned(plant, plant.controller, plant.bounds, generations=2)
    assert mean_cost(plant, controller, TUNING_SEEDS[:3]) < 0.8 * min(costs)


def step_response(plant):
    """The change of the value, after the actuator opens fully."""
    start = plant.reset(seed=0)[0][0]
    return np.array([plant.step(plant.action_space.high)[0][0] for _ in range(100)]) - start


def test_nothing_arrives_during_the_dead_time():
    response = step_response(plant := DeadTime())
    assert np.flatnonzero(response > 1e-3)[0] == plant.delay


def test_the_drums_level_first_moves_the_wrong_way():
    response = step_response(WrongWay())
    assert response[:5].max() < 0 < response[-1]
