"""The columns that `info_fields` asks of a dataset."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rl_training.config.dataset import DatasetSettings
from rl_training.datasets.checks import require_numbers
from rl_training.datasets.reading import read_dataset
from rl_training.errors import ConfigError
from tests.datasets.logs import lines

HEADER = "time,obs,action,reward,cost,note"
ROWS = [[t, t / 2, t % 2, -t, 10 * t, "fine"] for t in range(12)]


def from_file(name, keys):
    require_numbers(dataset := read_dataset(DatasetSettings(path=name), keys))
    return dataset


def from_csv(rows=ROWS, header=HEADER, keys=("cost",)):
    Path("log.csv").write_text(lines(header, rows))
    return from_file("log.csv", keys)


def from_archive(**info):
    steps = np.arange(4.0)
    np.savez("log.npz", obs=steps, actions=steps, rewards=-steps, done=steps == 3, **info)
    return from_file("log.npz", ["cost"])


def from_minari(infos):
    pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.new(Path("data").absolute(), spaces.Discrete(4), spaces.Discrete(2))
    steps = {"actions": [0, 1, 0], "rewards": [-1.0, -2.0, -3.0], "infos": infos}
    flags = {"terminations": [False, False, True], "truncations": [False] * 3}
    storage.update_episodes([EpisodeBuffer(observations=[0, 1, 2, 3], **steps, **flags)])
    return from_file("data", ["cost"])


def rewards_with_costs(dataset):
    """Each cost here is -10 times the reward of its step, which shows that they stay in line."""
    (chunk,) = dataset.chunks()
    assert dataset.info_at(chunk.rows)["cost"].tolist() == (-10 * chunk.rewards).tolist()
    return chunk.rewards.tolist()


def test_a_column_follows_its_rows_and_is_neither_a_feature_nor_left_out():
    dataset = from_csv(ROWS[::-1])
    assert rewards_with_costs(dataset) == [-t for t in range(11)]
    assert dataset.obs[()].shape[1] == 1
    assert (dataset.account.roles["info"], dataset.account.unused) == (["cost"], ["note"])


def test_a_column_that_counts_up_is_not_taken_for_an_index():
    rows = [[t / 2, t % 2, -t, 10 * t] for t in [*range(20), *range(30, 50)]]
    assert from_csv(rows, "obs,action,reward,cost", keys=()).account.gaps == 1
    assert from_csv(rows, "obs,action,reward,cost").account.gaps == 0


def test_a_column_that_names_the_time_still_gives_the_order():
    dataset = from_csv(ROWS[::-1], keys=["cost", "time"])
    assert rewards_with_costs(dataset) == (-dataset.info["time"][:11]).tolist()
    assert dataset.info["time"].tolist() == list(range(12))


def test_a_row_without_its_value_is_left_out_and_named():
    dataset = from_csv([[*row[:4], "" if row[0] == 5 else row[4], "fine"] for row in ROWS])
    assert rewards_with_costs(dataset) == [0, -1, -2, -3, -6, -7, -8, -9, -10]
    assert "row 6, column 'cost' is missing" in dataset.account.losses[0]


def test_it_moves_with_rewards_that_are_logged_a_row_late():
    episode = [[0, "", "", ""], [1, 0, -1, 10], [2, 1, -2, 20]]
    rows = [[number, *row] for number in range(3) for row in episode]
    assert rewards_with_costs(from_csv(rows, "episode,obs,action,reward,cost")) == [-1, -2] * 3


def test_an_array_of_an_archive():
    dataset = from_archive(cost=10 * np.arange(4)[:, None], other=np.ones(4))
    assert rewards_with_costs(dataset) == [0, -1, -2, -3]
    assert dataset.account.unused == ["other"]


@pytest.mark.parametrize("costs", [[99, 10, 20, 30], [10, 20, 30]], ids=["reset too", "steps"])
def test_minaris_infos(costs):
    assert rewards_with_costs(from_minari({"cost": np.array(costs)})) == [-1, -2, -3]


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: from_csv(keys=["costs"]), "info_fields has 'costs', .*no column.*mean 'cost'"),
        (lambda: from_csv(keys=["note"]), "'note', but that column does not hold numbers"),
        (lambda: from_csv([[*x[:4], '"[1, 2]"', ""] for x in ROWS]), "'cost' has lists of 2"),
        (lambda: from_csv([[*x[:4], "", ""] for x in ROWS]), "'cost' is missing.*every row"),
        (lambda: from_archive(), "info_fields has 'cost', but it has no array"),
        (lambda: from_archive(cost=np.ones(3)), r"info 'cost' has shape \(3,\)"),
        (lambda: from_archive(cost=np.array(list("abcd"))), "info 'cost' must be numbers"),
        (lambda: from_archive(cost=[0, np.nan, 0, 0]), "row 1, .* of info.cost has nan"),
        (lambda: from_minari({}), "info_fields has 'cost', but episode 0 has no info"),
        (lambda: from_minari({"cost": np.ones((4, 2))}), r"\(4, 2\) as info 'cost'"),
    ],
)
def test_what_cannot_give_a_number_for_each_step_is_refused(read, cause):
    with pytest.raises(ConfigError, match=cause):
        read()
