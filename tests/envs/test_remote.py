import multiprocessing
import subprocess
import sys

import pytest

import rl_training
from rl_training.errors import TrainingError
from tests.envs.test_wrappers import NORMALIZE
from tests.helpers import ROOT
from tests.run.test_resume import At, assert_same_run
from tests.tasks import Crashing, Drift, Quitting


@pytest.fixture(autouse=True)
def importable_tests(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_subprocesses_give_the_same_run_also_across_a_stop_in_mid_round(small):
    expected = small(num_envs=3, wrappers=NORMALIZE).learn()
    with small(num_envs=3, wrappers=NORMALIZE, subprocess_envs=True) as model:
        before = len(multiprocessing.active_children())
        model.learn(callbacks=[At(20)])
        folder = model.learn(callbacks=[At(40)]).run_dir
        assert len(multiprocessing.active_children()) == before + 2
    assert len(multiprocessing.active_children()) == before - 1
    with rl_training.load(folder) as resumed:
        assert_same_run(resumed.learn(), expected)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: Drift(fault="raise", fault_at=1), "motor"),
        (Crashing, "died"),
        (Quitting, r"sys.exit\(\)"),
    ],
)
def test_a_fault_in_a_subprocess_stops_the_run(small, env, cause):
    with pytest.raises(TrainingError, match=f"at step 1: .*{cause}"):
        small(env=env, subprocess_envs=True, eval_interval=0).learn()


def test_a_hung_subprocess_ends_after_its_run_is_killed():
    script = """
from rl_training.envs.remote import SubprocessEnv
from tests.tasks import Hanging
SubprocessEnv(Hanging).step(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE) as run:
        assert run.stderr.readline().strip() == b"hanging"
        run.kill()
        run.communicate(timeout=100)  # the pipe stays open while the subprocess lives
