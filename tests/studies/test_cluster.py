import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, same_run
from tests.studies.test_study import BASE, gated_config, written

# No network but loopback, and no process that outlives the test.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


def tell(name):
    """Run a story of cluster_story.py, and return what its drivers said."""
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep Ray on loopback")
    scratch = Path("scratch").absolute()
    scratch.mkdir()
    modules = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    places = {"PYTHONPATH": modules, "TMPDIR": str(scratch), "RAY_TMPDIR": "/tmp"}
    story = subprocess.run(
        [*ALONE, sys.executable, "-m", "tests.studies.cluster_story", name],
        env=os.environ | QUIET | TOKEN | places,
        capture_output=True,
        text=True,
        timeout=400,
    )
    log = Path("driver.log").read_text()
    assert story.returncode == 0, story.stderr + log
    return log


def test_runs_on_ray_survive_a_lost_node_and_a_killed_driver(cli):
    file = gated_config()
    search = {"base": {"config": file}, "space": {"num_envs": [1, 2]}, "trials": 1}
    written("search.json", search | {"seeds": [0], "check_seeds": [1]})
    fragile = {"algo": "dqn", "env_id": "gated:Fragile-v0", "num_envs": 2}
    written("fragile.json", BASE | fragile | {"env_kwargs": {"mark": str(Path("died").absolute())}})
    log = tell("losses")
    assert "nothing answers at" in log
    assert "goes on from its last checkpoint" in log
    assert Path("runs/search/best.yaml").exists()
    assert not list(Path("scratch").glob("rl-training-node-*"))
    assert Path("gpus").read_text() == "-1"
    assert Path("died").exists()
    assert same_run("single", cli("train", "--config", "fragile.json").values["run_dir"])
    for seed in (0, 1):
        alone = cli("train", "--config", file, f"--set=seed={seed}", "--set=threads=1")
        assert same_run(f"study/seed{seed}", alone.values["run_dir"])
        assert "From step 80" in Path(f"study/seed{seed}/log.txt").read_text()


def test_a_driver_whose_own_node_dies_ends_with_an_error_and_goes_on_later(cli):
    file = gated_config()
    assert tell("own_node").count("the Ray node on this machine") == 2
    alone = cli("train", "--config", file, "--set=threads=1").values["run_dir"]
    assert same_run("study/seed0", alone)
    assert same_run("single", alone)
    assert "From step 80" in Path("study/seed0/log.txt").read_text()
