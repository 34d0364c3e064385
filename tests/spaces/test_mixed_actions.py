import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rl_training import Auto, ManagedAlgorithm
from rl_training.errors import ConfigError, InputError, TrainingError
from rl_training.spaces.actions import actions_for, actions_from
from rl_training.spaces.nesting import parts_of
from tests.helpers import stored
from tests.tasks import MIXED, Sampler

VECTOR = spaces.Box(-1, 1, (2,))
CHOICES = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(fans=spaces.MultiBinary(2))])
SPACES = {
    "mixed": MIXED,
    "choices": CHOICES,
    "matrix": spaces.MultiBinary((2, 3)),
    "many": spaces.MultiDiscrete([5] * 12, start=range(12)),
    "whole": spaces.Tuple([spaces.Box(0, 9, (), np.int32), spaces.Discrete(1)]),
}


def assert_same(found, expected):
    assert parts_of(found).keys() == parts_of(expected).keys()
    for ours, theirs in zip(parts_of(found).values(), parts_of(expected).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("continuous", [True, None])
@pytest.mark.parametrize("name", SPACES)
def test_actions_survive_encoding(name, continuous):
    actions = actions_from(actions_for(space := SPACES[name], continuous).describe())
    (batches := batch_space(space, 30)).seed(0)
    encoded = actions.encode_batch(batch := batches.sample(), 30, "actions")
    assert_same(actions.decode_batch(encoded), batch)
    each = [actions.decode(row) for row in encoded]
    assert actions.space() == space
    assert all(map(space.contains, each))
    np.testing.assert_allclose(actions.encode_batch(each, 30, "actions"), encoded, atol=1e-6)


def test_the_cost_grows_with_the_parts():
    assert [actions_for(spaces.MultiBinary(n)).width for n in (5, 6, 50)] == [1, 6, 50]
    assert actions_for(SPACES["many"]).width == 60


@pytest.mark.parametrize(
    ("algo", "space", "fields"),
    [
        ("sac", MIXED, {}),
        ("td3", CHOICES, {"num_envs": 2, "wrappers": ["FlattenObservation"]}),
        ("c51", CHOICES, {}),
    ],
)
def test_a_run_plays_exports_and_logs_them(small, cli, algo, space, fields):
    model = small(algo, {"history": 2}, env=lambda: Sampler(VECTOR, space), **fields)
    model.learn(60)
    first = model.predict([0.1, 0.2], episode_start=True)
    assert space.contains(first)
    printed = cli("export", "--checkpoint", model.save("model")).values
    session = onnxruntime.InferenceSession("policy.onnx")
    feed = {x.name: np.zeros((1, x.shape[1]), np.float32) for x in session.get_inputs()}
    names = [name for name in printed["outputs"].split(",") if name.startswith("action")]
    found = session.run(names, feed | {"obs": np.float32([[0.1, 0.2]])})
    assert_same(tuple(x[0] for x in found), tuple(parts_of(first).values()))

    logs = model.save_dataset("logs", num_episodes=3)
    pupil = ManagedAlgorithm(algo=algo, dataset=logs, offline_updates=1, algo_kwargs={"n_step": 1})
    taken = pupil.agent.actions.parts.flatten(
        pupil.agent.actions.decode_batch(stored(pupil.agent)["actions"]),
        len(pupil.agent.replay),
        "",
    )
    trace = model.trace(3)
    played = [trace[name] for name in pupil.agent.actions.parts.names()]
    np.testing.assert_allclose(taken, np.transpose(played), atol=1e-4)


def test_history_holds_the_choices_that_were_made(small):
    model = small("td3", {"history": 1, "n_step": 1}, env=lambda: Sampler(VECTOR, MIXED))
    model.learn(40)
    replay, actions = stored(model.agent), model.agent.actions
    applied = actions.encode_batch(actions.decode_batch(replay["actions"]), 40, "")
    np.testing.assert_allclose(replay["next_obs"][:, -actions.width :], applied, atol=1e-5)


class Panel(gymnasium.Env):
    """It pays for switches, a selector and a valve that match its readings."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(
        gear=spaces.Discrete(3), switches=spaces.MultiBinary(2), valve=spaces.Box(-1, 1, (1,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        gear = 1 if self.obs[0] > 0 else 2 * int(self.obs[1] > 0)
        right = (action["gear"] == gear) + np.sum(action["switches"] == (self.obs > 0))
        return self.obs, right - abs(action["valve"][0] - self.obs[1] / 2), True, False, {}


def test_auto_learns_every_part():
    model = Auto(env=Panel, total_timesteps=6_000, eval_interval=0)
    model.learn()
    assert model.evaluate(num_episodes=200)["eval_return_mean"] > 2.7  # of 3, and 0.8 by chance


def test_what_cannot_work_is_refused(small):
    with pytest.raises(ConfigError, match=r"4,096 combinations.*Use auto, sac or td3"):
        small("dqn", env=lambda: Sampler(VECTOR, spaces.MultiBinary(12)))
    with pytest.raises(ConfigError, match="needs a discrete"):
        small("dqn", env=lambda: Sampler(VECTOR, MIXED))
    with pytest.raises(ConfigError, match="Text actions are not supported"):
        small("sac", env=lambda: Sampler(VECTOR, spaces.Tuple([spaces.Text(3)])))
    with pytest.raises(TrainingError, match="action_mask needs an algorithm for discrete"):
        small("sac", env=lambda: Sampler(VECTOR, MIXED, masked="info")).learn()
    with pytest.raises(InputError, match="has no part 'pumps'"):
        small("sac", env=lambda: Sampler(VECTOR, MIXED)).evaluate(policy=lambda obs: {"gear": 1})


def test_logged_columns_must_be_in_the_environments_order(small):
    rows = np.tile([0, 1], 10)
    table = {"x": rows, "valve": rows / 2, "pump": rows, "reward": rows}
    space = spaces.Dict(pump=spaces.Discrete(2), valve=spaces.Box(0, 1, (1,)))

    def model(actions):
        dataset = {"table": table, "obs": ["x"], "actions": actions, "reward": "reward"}
        return small("td3", env=lambda: Sampler(spaces.Box(0, 1, (1,)), space), dataset=dataset)

    table = pytest.importorskip("pandas").DataFrame(table)
    assert stored(model(["pump", "valve"]).agent)["actions"][:2].tolist() == [[-1, -1], [1, 0]]
    with pytest.raises(ConfigError, match=r"environment has \['pump', 'valve'\]"):
        model(["valve", "pump"])
