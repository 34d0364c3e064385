"""Tables and reward functions from Python, the spaces of logs, and what a run says of them."""

import copy
import logging
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

import rl_training
from rl_training import TD3BC
from rl_training.config.dataset import DatasetSettings, from_checkpoint
from rl_training.datasets.checks import spaces_in
from rl_training.datasets.reading import read_dataset
from rl_training.errors import ConfigError, TrainingWarning
from tests.datasets.logs import episodes, lines, read, read_table, steps
from tests.helpers import stored

PLANT = {
    "time": [3, 2, 1, 0],
    "level": [8.0, 4.0, 2.0, 1.0],
    "setpoint": [1e8 + 1] * 4,
    "mode": ["auto", "hand", "auto", "auto"],
    "action": [0.1, 0.2, 0.3, 0.4],
}
SMALL = {"offline_updates": 4, "backend": "torch", "algo_kwargs": {"hidden_sizes": [4]}}


def rewards(function, **changes):
    return [row[2] for row in steps(read_table(PLANT | changes, obs="level", reward=function))]


def test_a_reward_function_sees_exact_columns_in_time_order():
    assert rewards(lambda t: t["setpoint"] - 1e8 + t.level) == [2, 3, 5]
    assert rewards(lambda t: np.diff(t["level"], append=0)) == [1, 2, 4]
    assert rewards(lambda t: t["mode"] == "auto") == [1, 1, 0]


def test_a_reward_from_a_missing_reading_is_a_gap():
    assert rewards(lambda t: t["setpoint"] > 0, setpoint=[1, 1, 1, None]) == [1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t["levle"], "no column 'levle'. Did you mean 'level'"),
        (lambda t: t["level"].sum(), r"shape \(\). .* each of the 4 rows"),
        (lambda t: 1 if t["level"] > 1 else 0, "reward function failed. ValueError"),
        (lambda t: np.log(-t["level"]), "no finite reward from the function"),
        ("nowhere:cost", "cannot be imported"),
        (3, "not a column's name"),
    ],
)
def test_a_bad_reward_function_is_refused(function, message):
    with pytest.raises(ConfigError, match=message):
        rewards(function)


def test_a_config_may_name_a_function_but_a_checkpoint_may_not(monkeypatch):
    Path("plant_costs.py").write_text("def cost(t):\n    return -t['level']\n")
    monkeypatch.syspath_prepend(".")
    settings = DatasetSettings(table=PLANT, obs="level", reward="plant_costs:cost")
    assert from_checkpoint(settings) == settings
    with pytest.raises(ConfigError, match="never imported"):
        read_dataset(copy.deepcopy(from_checkpoint(settings)).replace(obs="setpoint"))
    assert "plant_costs" not in sys.modules
    assert rewards("plant_costs:cost") == [-1, -2, -4]
    del sys.modules["plant_costs"]
    assert rewards("TIC101:PV", **{"TIC101:PV": [0, 7, 8, 9]}) == [9, 8, 7]


def test_a_loaded_run_never_imports_its_reward(monkeypatch):
    Path("plant_prices.py").write_text("def cost(t):\n    return -t['level']\n")
    Path("log.csv").write_text(lines("level,action", [[1, 0.1], [2, 0.2], [3, 0.3]]))
    monkeypatch.syspath_prepend(Path.cwd())
    logs = {"path": "log.csv", "obs": "level", "reward": "plant_prices:cost"}
    saved = TD3BC(dataset=logs, **SMALL).save("unlearned")
    del sys.modules["plant_prices"]
    loaded = rl_training.load(saved)
    assert loaded.learn().run_dir.is_dir()
    with pytest.raises(ConfigError, match="never imported"):
        TD3BC(loaded.config)
    assert "plant_prices" not in sys.modules


def test_a_run_resumes_without_its_table_or_function():
    logs = {"table": pa.table(PLANT), "obs": "level", "reward": lambda t: -t["level"]}
    model = TD3BC(dataset=logs, **SMALL)
    loaded = rl_training.load(model.save("unlearned"))
    assert loaded.config == model.config
    assert stored(loaded.agent)["rewards"].tolist() == [-1, -2, -4]
    assert loaded.learn().run_dir != model.learn().run_dir
    assert loaded.predict([2.0]) == model.predict([2.0])
    with pytest.raises(ConfigError, match="pass it again"):
        TD3BC(loaded.config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "dataset.path is required"),
        ({"path": "a.csv", "table": PLANT}, "Give one of them"),
        ({"table": [1, 2]}, "is not a pandas, Polars or Arrow table"),
        ({"table": PLANT, "sheet": "May"}, "would be ignored"),
        ({"path": "a.csv", "encoding": "klingon"}, "is not an encoding"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        read_dataset(DatasetSettings(**keys))


def archive(obs, actions, **arrays):
    flags = {"terminals": np.zeros(len(obs), bool), "timeouts": np.zeros(len(obs), bool)}
    np.savez(
        "log.npz", observations=obs, actions=actions, rewards=np.ones(len(obs)), **flags | arrays
    )
    return read_dataset(DatasetSettings(path="log.npz"))


def spaces_of(obs, actions, continuous=None):
    return spaces_in(archive(obs, actions), DatasetSettings(path="log.npz"), continuous)


@pytest.mark.parametrize(
    ("values", "space"),
    [
        ([0, 1], spaces.Discrete(2)),
        ([1.0, 2.0, 3.0], spaces.Discrete(3, start=1)),
        ([-1, 0, 1], spaces.Discrete(3, start=-1)),
        ([[0, 1], [1, 2], [0, 3]], spaces.MultiDiscrete([2, 3], start=[0, 1])),
        (range(500, 3000, 50), spaces.Box(500, 2950, (1,))),
        (range(101), spaces.Box(0, 100, (1,))),
    ],
)
def test_actions_are_choices_only_where_they_are_counted(values, space):
    actions = np.concatenate([values] * 9)
    assert spaces_of(np.ones(len(actions)), actions)[1] == space


@pytest.mark.parametrize("values", [[0, 2, 3], [0, 0.5, 1], [0, 3000]])
@pytest.mark.parametrize("continuous", [None, False])
def test_a_few_other_values_need_a_word(values, continuous):
    with pytest.raises(ConfigError, match=r"takes only the values .* dataset\.action_low"):
        spaces_of(np.ones(9 * len(values)), np.tile(values, 9), continuous)


def test_whole_readings_are_not_states():
    actions = np.arange(9) % 2
    assert spaces_of(np.arange(9), actions)[0] == spaces.Discrete(9)
    assert spaces_of(np.arange(9) + 100_000, actions)[0] == spaces.Box(-np.inf, np.inf, (1,))


def test_an_archive_may_leave_out_next_obs():
    marks = {"terminals": np.arange(6) == 1, "timeouts": np.arange(6) == 3}
    assert episodes(archive(np.arange(6.0), np.zeros(6), **marks)) == [
        [0, 1, "end"],
        [2, 3],
        [4, 5],
    ]


def test_a_gap_in_next_obs_truncates():
    text = lines("obs,next_obs,action,reward", [[0, 1, 0, 0], [1, 2, 0, 0], [5, 6, 0, 0]])
    assert episodes(read(text)) == [[0, 1, 2], [5, 6]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_short_minari_episode_is_named(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    no, box = np.zeros(3, bool), spaces.Box(-1, 1, (1,))
    keys = {"actions": np.zeros((3, 1)), "rewards": no * 0.0, "terminations": no, "truncations": no}
    buffers = [
        minari.data_collector.EpisodeBuffer(observations=np.zeros((n, 1)), **keys) for n in (4, 3)
    ]
    minari.create_dataset_from_buffers("short-v0", buffers, observation_space=box, action_space=box)
    with pytest.raises(ConfigError, match="episode 1 has 3 observations for 3 rewards"):
        read_dataset(DatasetSettings(path="short-v0"))


def test_doctor_and_a_run_say_what_was_taken(cli, caplog):
    rows = [[9 - i, "Bad" if i == 4 else i, i / 7, 1, "x"] for i in range(10)]
    Path("log.csv").write_text(lines("time,obs,action,reward,note\ns,m,W,EUR,", rows))
    said = {
        "dataset": "7 steps in 2 episodes, of which 0 terminate, from 11 rows",
        "columns": "obs = obs; actions = action; reward = reward; time = time",
        "columns_left_out": "note",
        "rows_left_out": "1 row with a bad reading (row 6, column 'obs' has 'Bad', which is not a "
        "reading); 1 row without data (row 1 is a row of units)",
        "gaps": "1. The first is a gap after row 7, because a value is missing",
        "reading": "Its rows are newest first, so they were sorted by 'time'",
    }
    with caplog.at_level(logging.INFO), pytest.warns(TrainingWarning, match="row 6, column 'obs'"):
        TD3BC(dataset="log.csv", **SMALL)
    found = cli("doctor", "log.csv").values
    for topic, text in said.items():
        assert text in found[topic]
        assert text in caplog.text


def test_doctor_takes_raw_logs_beside_wrappers(cli):
    rows = [[0.6, 0.8, i / 9, 1.9, -1] for i in range(9)]
    Path("log.csv").write_text(lines("obs_0,obs_1,obs_2,action,reward", rows))
    wrappers = "wrappers=[{RescaleAction: {min_action: 0.0, max_action: 1.0}}]"
    found = cli("doctor", "Pendulum-v1", "--set", "dataset=log.csv", "--set", wrappers).values
    assert found["dataset"].startswith("ok: 8 steps")
