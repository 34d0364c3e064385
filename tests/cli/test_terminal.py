import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from rl_training.cli.app import app
from rl_training.config.train import TrainConfig
from rl_training.run import display

NOISY = """
import ctypes, os, sys
from rl_training.cli.terminal import command, say

with command(None) as out:
    say("said")
    os.write(1, b"written\\n")
    if sys.platform != "win32":
        ctypes.CDLL(None).printf(b"buffered until the end\\n")
    print("printed")
    open("finished", "w").close()
    print("key=value", file=out)
"""


def noisy(**streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-c", NOISY], text=True, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_native_prints_stay_off_stdout():
    result = noisy()
    assert (result.returncode, result.stdout) == (0, "key=value\n")
    assert {"written", "printed", "said"} <= set(result.stderr.splitlines())


def test_a_closed_stderr_ends_nothing(closed_pipe):
    result = noisy(stderr=closed_pipe)
    assert (result.returncode, result.stdout) == (0, "key=value\n")


def test_a_closed_stdout_ends_nothing_but_is_no_success(closed_pipe):
    result = noisy(stdout=closed_pipe)
    assert (result.returncode, Path("finished").exists()) == (1, True)
    assert result.stderr.count("stdout took no results") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("status", ["", "0"])
def test_an_environment_that_exits_is_no_success(cli, status):
    module = f"quitter{status}"
    Path(f"{module}.py").write_text(
        "import sys, gymnasium, tests.tasks\n"
        "class Quitter(tests.tasks.Drift):\n"
        f"    def step(self, action): sys.exit({status})\n"
        f"gymnasium.register('Quitter{status}-v0', Quitter)"
    )
    outcome = cli("train", "dqn", f"{module}:Quitter{status}-v0", "--set=backend=torch")
    assert (outcome.status, f"{module}.py:3" in outcome.err) == (1, True)


def test_a_message_cannot_command_the_terminal(cli):
    outcome = cli("train", "--config", "\x1b[2J\r\u202e.yaml")
    assert r"\x1b[2J\r\u202e.yaml" in outcome.err


def test_help_is_whole_at_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    listed = cli("--help").out
    assert max(map(len, listed.splitlines())) <= 80
    for command in app.registered_commands:
        assert command.callback.__doc__.splitlines()[0] in listed


def test_the_bar_is_whole_at_80_columns(monkeypatch):
    screen = io.StringIO()
    console = Console(file=screen, width=80, force_terminal=True, color_system=None)
    monkeypatch.setattr(display, "Console", lambda stderr: console)
    metrics = {"total_steps": 12_345_678, "episode_return_mean": -12345.6}
    metrics |= {"steps_per_second": 123_456, "best_eval_return": -1234.5}
    bar = display.ProgressDisplay(TrainConfig(algo="dqn"), 50_000_000)
    bar.on_start(None, metrics)
    bar.on_log(None, metrics)
    bar.close()
    assert "12345678/50000000" in screen.getvalue()
    assert "123,456 steps/s" in screen.getvalue()
    assert "\u2026" not in screen.getvalue()
