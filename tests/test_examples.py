import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, metric_lines, stored_arrays

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", [path.name for path in EXAMPLES.glob("*_reference.py")])
def test_reference_scripts(run, name):
    out = run(name, "--total-timesteps", 1200, "--output-dir", "out")
    (folder,) = Path("out").absolute().iterdir()
    assert f"run_dir={folder}" in out
    assert "eval_return_mean" in out
    assert metric_lines(folder)[-1][0] == 1200


def test_the_step_wise_loop_learns(run):
    returns = [
        float(line.split()[-1]) for line in run("td3_stepwise.py", "--episodes", 70).splitlines()
    ]
    assert sum(returns[-10:]) / 10 > -500 > sum(returns[:10]) / 10


def test_own_environment_learns_the_right_power(run):
    power = float(run("own_environment.py").split("heats with ")[1].split()[0])
    assert power == pytest.approx(1.3, abs=0.25)


@pytest.mark.parametrize("name", ["huber_dqn", "soft_dqn"])
def test_an_algorithm_from_outside_gets_the_commands_and_exact_resume(cli, monkeypatch, name):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, name, raising=False)
    train = ["train", name, "CartPole-v1", "--import", name, "--set=algo_kwargs.learning_starts=50"]
    whole = cli(*train, "--total-timesteps", 200).values
    folder = cli(*train, "--total-timesteps", 120).values["run_dir"]
    resumed = cli("resume", "--checkpoint", folder, "--total-timesteps", 200).values
    assert whole["backend"] == "torch"
    assert metric_lines(folder)[-1][1]["updates"] > 100
    assert stored_arrays(resumed["checkpoint_path"]) == stored_arrays(whole["checkpoint_path"])
    assert "eval_return_mean" in cli("eval", "--checkpoint", folder).out


@pytest.mark.parametrize("name", ["huber_dqn.py", "soft_dqn.py"])
def test_an_algorithm_from_outside_runs_as_a_script(run, name):
    assert "'loss'" in run(name, "--total-timesteps", 1020)
