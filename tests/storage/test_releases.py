"""What each release stored goes on.

`keep_release.py` makes the fixtures.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import optuna
import pytest

import rl_training
from tests.helpers import metric_lines, parameters, stored_arrays
from tests.storage.keep_release import FIXTURES, STEP_WISE, answers, drive, env_of

RELEASES = sorted(path.stem for path in FIXTURES.glob("release-*.zip"))
CHECKPOINTS = [
    (release, path.stem)
    for release in RELEASES
    for path in map(Path, zipfile.ZipFile(FIXTURES / f"{release}.zip").namelist())
    if path.match("*.safetensors") and path.parent.name == path.parts[0]
]

# Another release made them, so going on need not be bit for bit.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Training goes on .* not bit for bit", "ignore:The environment could not"
)


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def runs(release):
    shutil.unpack_archive(FIXTURES / f"{release}.zip")
    return Path("runs")


@pytest.mark.parametrize("backend", [None, "torch"], ids=["as saved", "torch"])
@pytest.mark.parametrize(("made_by", "name"), CHECKPOINTS)
def test_a_checkpoint_answers_alike_and_trains_on(made_by, name, backend):
    shutil.unpack_archive(FIXTURES / f"{made_by}.zip")
    path = Path(f"checkpoints/{name}.safetensors")
    kept = json.loads(path.with_suffix(".json").read_text())
    loaded = rl_training.load(
        path, backend=backend, env=None if name == STEP_WISE else env_of(name)
    )
    agent = getattr(loaded, "agent", loaded)

    loaded.save("again")
    assert stored_arrays(path).items() <= stored_arrays("again").items()
    said = answers(agent, kept["observations"])
    for key, expected in kept["answers"].items():
        np.testing.assert_allclose(said[key], expected, rtol=0, atol=1e-5, err_msg=key)

    steps, updates, before = agent.total_steps, agent.updates, parameters(agent)
    if name == STEP_WISE:
        drive(agent, 10)  # in the episode that was running
    else:
        loaded.learn(steps + 10)
    assert (agent.total_steps, agent.updates) == (steps + 10, updates + 10)
    assert parameters(agent) != before


def goes_on(folder):
    """Checks that the run was stopped. What it returns checks that it went on from there."""
    assert rl_training.load(folder).total_steps == 45
    before = (folder / "metrics.jsonl").read_text()
    assert before

    def finished():
        steps = [step for step, _ in metric_lines(folder)]
        kept = (folder / "metrics.jsonl").read_text().startswith(before)
        return kept and steps == [30, 60, 90]

    return finished


def test_a_stopped_run(runs, cli):
    finished = goes_on(runs / "run")
    outcome = cli("resume", "--checkpoint", runs / "run")
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.values["metrics"])["updates"] == 71
    assert finished()


def test_a_stopped_study(runs, cli):
    finished = goes_on(runs / "study/dqn/CartPole-v1/seed0")
    outcome = cli("study", "--config", "study.json", "--workers", 1)
    assert (outcome.status, outcome.values["finished"]) == (0, "2"), outcome.err
    assert finished()


def test_a_stopped_search(runs, cli):
    def trials():
        storage = f"sqlite:///{runs}/search/optuna.sqlite"
        return optuna.load_study(study_name="search", storage=storage).trials

    finished, (stopped,) = goes_on(runs / "search/trials/trial0/seed0"), trials()
    outcome = cli("tune", "--config", "search.json", "--workers", 1)
    assert outcome.status == 0, outcome.err
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 2
    assert (stopped.state.name, stopped.params) == ("RUNNING", trials()[0].params)
    assert finished()
