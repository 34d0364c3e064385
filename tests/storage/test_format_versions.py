"""What each version of the file format stored still opens whole, and goes on.

An archive holds three configs, and the `runs` that `train`, `study` and `tune` made of them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import optuna
import pytest

import rl_training
from rl_training.storage.file import VERSION
from tests.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"

# Another machine made them, so going on need not be bit for bit.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Training goes on", "ignore:The environment could not"
)


@pytest.fixture(params=range(1, VERSION + 1))
def version(request):
    return request.param


@pytest.fixture
def runs(version):
    shutil.unpack_archive(FIXTURES / f"format-{version}-folders.zip")
    return Path("runs")


def test_a_checkpoint(version):
    model = rl_training.load(FIXTURES / f"format-{version}.safetensors")
    expected = np.loadtxt(FIXTURES / f"format-{version}.txt")
    np.testing.assert_allclose(model.predict(expected[:, :3])[:, 0], expected[:, 3], atol=1e-5)
    assert (model.total_steps, len(model.agent.replay), model.agent.updates) == (25, 16, 16)
    assert model.learn(40).metrics["updates"] == 31


def test_a_run_folder(runs, cli):
    before = (runs / "run/metrics.jsonl").read_text()
    outcome = cli("resume", "--checkpoint", runs / "run", "--total-timesteps", 90)
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.values["metrics"])["updates"] == 71
    after = (runs / "run/metrics.jsonl").read_text()
    assert after.startswith(before)
    assert [json.loads(line)["step"] for line in after.splitlines()] == [30, 60, 90]


def test_a_study(runs, cli):
    finished = runs / "study/dqn/CartPole-v1/seed0/checkpoints/latest.safetensors"
    before = finished.read_bytes()
    outcome = cli("study", "--config", "study.yaml", "--seeds", "0,1", "--workers", 1)
    assert (outcome.status, outcome.values["finished"]) == (0, "2"), outcome.err
    assert finished.read_bytes() == before
    assert cli("report", runs / "study").status == 0


def test_a_search(runs, cli):
    def trials():
        storage = f"sqlite:///{runs}/search/optuna.sqlite"
        study = optuna.load_study(study_name="search", storage=storage)
        return [(trial.params, trial.value) for trial in study.trials]

    before, config = trials(), Path("search.yaml")
    config.write_text(config.read_text().replace("trials: 2", "trials: 3"))
    outcome = cli("tune", "--config", config, "--workers", 1)
    assert outcome.status == 0, outcome.err
    *old, (_, new_score) = trials()
    assert old == before
    assert new_score > 0
