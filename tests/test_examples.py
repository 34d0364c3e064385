import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, metric_lines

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
