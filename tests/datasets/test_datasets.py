import os
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from gymnasium import spaces

import rl_training
from rl_training import DQN, TD3BC, Auto, Callback
from rl_training.errors import ConfigError, InputError, TrainingWarning
from tests.helpers import is_continuous, metric_lines, same_run, stored
from tests.tasks import Drift, Sampler

CLEAN = """run,temp,flow,valve,gain,stop
a,20.5,1.25,0.5,-1.5,false
a,21.5,1.5,0.25,-0.5,false
a,22.5,1.75,,,
b,30.5,2.25,1,2.5,false
b,31.5,2.5,0,3.5,true
b,40.5,3.25,0.75,4.5,false
b,41.5,3.5,0.75,5.5,false
"""
COLUMNS = {"obs": ["temp", "flow"], "actions": "valve", "reward": "gain"}
COLUMNS |= {"episode": "run", "terminated": "stop"}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def from_text(text, algo_kwargs=None, **keys):
    name = "logs [1].csv"
    Path(name).write_text(text, encoding="utf-8", newline="")
    dataset = {"path": name, **COLUMNS, **keys}
    return TD3BC(dataset=dataset, algo_kwargs={"hidden_sizes": [4], **(algo_kwargs or {})})


def rows_of(model):
    return {name: column.tolist() for name, column in stored(model.agent).items()}


def test_no_transition_spans_two_episodes():
    rows = stored(from_text(CLEAN, {"n_step": 3, "gamma": 0.5}).agent)
    assert rows["obs"][:, 0].tolist() == [20.5, 21.5, 30.5, 31.5, 40.5]
    assert rows["next_obs"][:, 0].tolist() == [22.5, 22.5, 31.5, 31.5, 41.5]
    assert rows["rewards"].tolist() == [-1.75, -0.5, 4.25, 3.5, 4.5]
    assert rows["dones"].tolist() == [0, 0, 1, 1, 0]
    assert rows["actions"][:, 0].tolist() == [0, -0.5, 1, -1, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        EUROPEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\nb,30", "\n\n,,,,,\nb,30") + "\n\n",
        "Plant 7, March\n\n" + CLEAN,
        "Plant 7;;;;;\n;;;;;\n" + EUROPEAN,
        CLEAN.upper(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_steps(text):
    assert rows_of(from_text(text)) == rows_of(from_text(CLEAN))


def test_parquet_gives_the_same_steps():
    expected = rows_of(from_text(CLEAN))
    Path("plain.csv").write_text(CLEAN)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("plain.csv"), "logs.parquet")
    assert rows_of(from_text("", path="logs.parquet")) == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN.replace("true", "2"), {}, "row 5, column 'stop' has '2'"),
        (CLEAN, {"action_low": 0, "action_high": 0.9}, "row 4, column 'valve' has 1, .* bounds"),
        (EUROPEAN.replace("30,5", "1.030"), {}, "row 4, column 'temp' has '1.030'"),
        (CLEAN, {"reward": "gian"}, "Did you mean 'gain'"),
        (CLEAN.replace("flow", "temp"), {"obs": "temp"}, "more than one column"),
        (CLEAN.splitlines()[0], {}, "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(text, keys, message):
    with pytest.raises(ConfigError, match=message):
        from_text(text, **keys)


def test_commas_that_could_mark_thousands_need_a_word():
    text, keys = "o;a;r\n1,250;1;1\n2,500;2;1\n3,750;3;1\n", {"obs": "o", "actions": "a"}
    keys |= {"reward": "r", "episode": None, "terminated": None}
    with pytest.raises(ConfigError, match=r"dataset\.decimal"):
        from_text(text, **keys)
    assert rows_of(from_text(text, decimal=",", **keys))["obs"] == [[1.25], [2.5]]


def test_a_jump_in_time_is_named_and_ends_the_episode():
    lines = [f"2026-03-01 10:{minute:02}:00,{minute},{minute},0" for minute in (0, 1, 2, 30, 31)]
    Path("logs.csv").write_text("\n".join(["clock,obs,action,reward", *lines]))
    with pytest.warns(TrainingWarning, match="row 4, where column 'clock'"):
        model = TD3BC(dataset={"path": "logs.csv", "time": "clock"})
    assert rows_of(model)["next_obs"] == [[1], [2], [31]]


def archive(continuous=False, **changes):
    rng = np.random.default_rng(0)
    obs, ends = rng.normal(size=(61, 3)), np.arange(60) % 10 == 9
    actions = rng.uniform(-3, 5, (60, 1)) if continuous else rng.integers(2, size=60)
    arrays = {"obs": obs[:-1], "actions": actions, "rewards": rng.random(60) / 10}
    arrays |= {"next_obs": obs[1:], "terminated": ends, "truncated": 0 * ends}
    np.savez("logs.npz", **{k: x for k, x in (arrays | changes).items() if x is not None})
    return "logs.npz"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truncated": None}, "no array truncated"),
        ({"rewards": np.where(np.arange(60) == 7, np.nan, 0)}, "row 7, column 0 of rewards"),
        ({"actions": np.arange(60)}, "row 2, column 0 of actions has 2"),
        ({"obs": np.zeros((59, 3))}, "one row for each step"),
        ({"obs": np.zeros((60, 2)), "next_obs": np.zeros((60, 2))}, r"needs \(3,\)"),
        ({"obs": np.array([print] * 60)}, "cannot be read"),
    ],
)
def test_a_bad_archive_is_refused_with_its_place(changes, message):
    with pytest.raises(ConfigError, match=message):
        DQN(env=Drift, dataset=archive(**changes))


def test_a_gap_between_rows_is_named():
    with pytest.warns(TrainingWarning, match="gap before row 1, column 0 of obs"):
        DQN(dataset=archive(next_obs=np.zeros((60, 3))))


def test_what_cannot_fit_or_take_effect_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="the dataset needs 60"):
        DQN(dataset=archive(), algo_kwargs={"buffer_capacity": 50})
    with pytest.raises(ConfigError, match="total_timesteps needs an environment"):
        DQN(dataset=archive(), total_timesteps=10)
    with pytest.raises(ConfigError, match="needs a dataset"):
        DQN(env=Drift, offline_updates=5)
    monkeypatch.setattr("rl_training.machine.memory_limit", lambda: 1_000)
    with pytest.raises(ConfigError, match=r"with 60 rows, needs .* GB"):
        DQN(dataset=archive())


@pytest.mark.parametrize("algo", ["dqn", "td3_bc", "iql"])
def test_a_run_goes_on_online_and_resumes_in_either_phase_without_the_file(small, algo):
    class Stopping(Callback):
        def on_log(self, model, metrics):
            model.stop()

    keys = {"dataset": archive(is_continuous(algo)), "offline_updates": 50, "total_timesteps": 40}
    whole, parted = (small(algo, {"lr_schedule": "linear"}, **keys) for _ in "ab")
    os.remove("logs.npz")
    for _ in range(5):
        folder = parted.learn(callbacks=Stopping()).run_dir
        parted = rl_training.load(folder)
    assert same_run(folder, whole.learn().run_dir)
    counts = [(step, line["total_steps"], line["updates"]) for step, line in metric_lines(folder)]
    assert counts == [(20, 0, 20), (40, 0, 40), (50, 0, 50), (70, 20, 60), (90, 40, 70)]


def test_commands_need_no_environment(cli):
    assert "60 steps in 6 episodes" in cli("doctor", archive(True)).values["dataset"]
    command = ["train", "auto", "--set", "dataset=logs.npz", "--set", "offline_updates=30"]
    assert cli(*command, "--run-dir", "run").status == 0
    assert "Nothing to do" in cli(*command, "--run-dir", "run").err
    model = rl_training.load("run")
    assert (model.config.algo, model.agent.updates, model.total_steps) == ("td3_bc", 30, 0)
    assert Auto(dataset=archive()).config.algo_kwargs["conservative"] > 0


@pytest.mark.parametrize("num_envs", [1, 3])
def test_replay_comes_back_from_minari_as_it_was(small, num_envs):
    pytest.importorskip("minari")

    def env():
        image = spaces.Box(0, 255, (40, 40, 3), np.uint8)
        return Sampler(spaces.Dict(eye=image, gear=spaces.Discrete(3, start=1)))

    def transitions(model):
        rows, replay = np.arange(len(model.agent.replay)), model.agent.replay
        whole = np.hstack([replay.encoded(rows, False), replay.rows[rows]])
        return {row.tobytes() for row in whole}

    keys = {"buffer_capacity": 99, "learning_starts": 99}
    model = small("dqn", keys, env=env, num_envs=num_envs, eval_interval=0)
    model.learn(90)
    again = small("dqn", keys, env=env, dataset=model.save_dataset("written"))
    assert len(transitions(model) - transitions(again)) <= 3 * num_envs  # of running episodes
    assert len(transitions(again) - transitions(model)) <= 2 * num_envs


def test_replay_is_written_as_single_steps_while_targets_get_shorter(small):
    pytest.importorskip("minari")
    written = []
    for name, keys in [("fixed", {}), ("falling", {"n_step_start": 4, "n_step_interval": 25})]:
        keys |= {"n_step": 1, "buffer_capacity": 99, "learning_starts": 99}
        model = small("dqn", keys, eval_interval=0)
        model.learn(90)
        again = small("dqn", {"n_step": 1, "buffer_capacity": 99}, dataset=model.save_dataset(name))
        written.append(again.agent.replay.rows[:85].tolist())
    assert written[0] == written[1]


def test_a_policys_episodes_open_in_minari(small, cli, monkeypatch):
    minari = pytest.importorskip("minari")
    model = small("td3")
    command = ["dataset", "--checkpoint", model.save("file"), "--output", "store/drift-v0"]
    assert cli(*command, "--num-episodes", 3).status == 0
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.path.abspath("store"))
    returns = [episode.rewards.sum() for episode in minari.load_dataset("drift-v0")]
    assert np.mean(returns) == pytest.approx(model.evaluate(num_episodes=3)["eval_return_mean"])
    assert TD3BC(dataset="drift-v0").agent.actions.high == 5
    with pytest.raises(InputError, match="exists already"):
        model.save_dataset("store/drift-v0")
