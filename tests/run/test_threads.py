"""A run goes on with another number of threads."""

import json
from pathlib import Path

import pytest

import rl_training
from rl_training import TrainConfig
from rl_training.errors import TrainingWarning
from tests.helpers import same_run
from tests.studies.test_study import BASE, ship, written

# Wide enough for its work to be shared among threads.
KEYS = BASE["algo_kwargs"] | {"hidden_sizes": [96, 96], "batch_size": 64, "exploration_steps": 50}
CONFIG = BASE | {"algo": "dqn", "env_id": "CartPole-v1", "backend": "fused", "algo_kwargs": KEYS}


def recorded(folder):
    """The counts in config.yaml, the checkpoint's config and metadata.json."""
    return (
        TrainConfig.from_file(Path(folder, "config.yaml")).threads,
        rl_training.load(folder).config.threads,
        json.loads(Path(folder, "metadata.json").read_text())["threads"],
    )


def test_a_compiled_run_stays_the_same_run_and_records_each_count(cli):
    train = ["train", "--config", written("run.json", CONFIG), "--run-dir"]
    assert cli(*train, "whole", "--set=threads=1").status == 0
    assert cli(*train, "run", "--set=threads=1", "--total-timesteps=50").status == 0
    for arguments, threads in [
        ([*train, "run", "--set=threads=2", "--total-timesteps=100"], 2),
        (["resume", "--checkpoint=run", "--threads=3", "--total-timesteps=150"], 3),
    ]:
        outcome = cli(*arguments)
        assert (outcome.status, "warning" in outcome.err) == (0, False), outcome.err
        assert recorded("run") == (threads,) * 3
    rl_training.load("run", threads=2).learn(200)
    assert recorded("run") == (2, 2, 2)
    assert same_run("run", "whole")


def test_on_torch_another_count_is_warned_of(small):
    folder = small(backend="torch", threads=1).learn(60).run_dir
    with pytest.warns(TrainingWarning, match="threads 1 is now 2"):
        rl_training.load(folder, threads=2).learn(80)
    rl_training.load(folder).learn(100)
    assert recorded(folder) == (2, 2, 2)


def test_a_config_that_no_longer_sets_a_count_has_one_chosen(cli):
    train = ["train", "--config", written("run.json", CONFIG), "--run-dir=run"]
    assert cli(*train, "--set=threads=99", "--total-timesteps=10").status == 0
    assert cli(*train, "--total-timesteps=20").status == 0
    assert recorded("run")[:2] == (None, None)
    assert recorded("run")[2] < 99


def test_a_bad_count_is_refused(small, cli):
    outcome = cli("resume", "--checkpoint", small().learn(10).run_dir, "--threads=0")
    assert (outcome.status, "threads" in outcome.err) == (2, True)


def test_a_study_goes_on_in_its_folder(cli, monkeypatch):
    ship(monkeypatch)
    train = ["train", "--config", written("run.json", CONFIG | {"total_timesteps": 30}), "--seeds"]
    first = cli(*train, "0").values["study_dir"]
    outcome = cli(*train, "0,1", "--set=threads=2")
    assert (outcome.values["study_dir"], "1 are finished already" in outcome.err) == (first, True)
    assert recorded(Path(first, "seed1")) == (2, 2, 2)
