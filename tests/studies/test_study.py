import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from rl_training.config.reading import ConfigSource, read_config
from rl_training.config.study import TuneConfig
from rl_training.run.folder import sole_writer
from rl_training.run.run import Run
from rl_training.studies import running, scheduler, tuned
from rl_training.studies.jobs import Outcome
from rl_training.studies.planning import plan_seeds, plan_study
from rl_training.studies.space import Space
from tests.helpers import ROOT, SENDS_SIGNALS, same_run, wait_until

SETTINGS = {"hidden_sizes": [8], "batch_size": 8, "learning_starts": 20, "buffer_capacity": 500}
BASE = {"total_timesteps": 200, "eval_interval": 50, "eval_episodes": 1, "checkpoint_interval": 40}
BASE |= {"log_interval": 10, "device": "cpu", "algo_kwargs": SETTINGS}


def written(name, values):
    Path(name).write_text(values if isinstance(values, str) else json.dumps(values))
    return name


def gated_config():
    shutil.copy(ROOT / "tests/studies/gated.py", ".")
    task = {"algo": "dqn", "env_id": "gated:Gated-v0"}
    return written("run.json", BASE | task | {"env_kwargs": {"gate": str(Path("gate").absolute())}})


class InProcess:
    """A pool that starts no process. It is killed once for each entry of `losses`."""

    losses = ()

    def __init__(self, imports):
        self._losses = list(self.losses)

    def cores(self):
        return 1

    def run(self, job, stop):
        total = self._losses.pop(0) if (killed := bool(self._losses)) else None
        Run.start(job.config, job.folder.path).finish(total or job.config.total_timesteps)
        return Outcome("Its process ended by signal 9.", killed=True) if killed else Outcome()

    def close(self):
        pass


def ship(monkeypatch, **algo_kwargs):
    """As a release with this tuned config for every task would."""

    def shipped_config(algo, env_id):
        values = BASE | {"algo": algo, "env_id": env_id, "backend": "torch", "total_timesteps": 24}
        return ConfigSource("shipped", values | {"algo_kwargs": SETTINGS | algo_kwargs})

    monkeypatch.setattr(tuned, "shipped_config", shipped_config)
    monkeypatch.setattr(scheduler, "LocalPool", InProcess)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_study_keeps_the_tuned_config_that_it_began_with(cli, monkeypatch, recorded):
    values = {"algos": ["dqn"], "envs": ["CartPole-v1"], "base": {"algo_kwargs": {"n_step": 2}}}
    command = ["study", "--config", written("s.json", values), "--seeds"]
    ship(monkeypatch, gamma=0.5)
    assert cli(*command, 0).status == 0
    if not recorded:
        Path("runs/s", tuned.FILE).unlink()
    ship(monkeypatch, gamma=0.9, double=True)
    outcome = cli(*command, "0,1")
    assert (outcome.status, "1 are finished already" in outcome.err) == (0, True), outcome.err
    added = read_config(Path("runs/s/dqn/CartPole-v1/seed1/config.yaml")).values["algo_kwargs"]
    assert (added["gamma"], added["double"]) == (0.5, False)
    written("s.json", values | {"base": {"algo_kwargs": {"n_step": 3}}})
    assert "n_step is 2, not 3" in cli(*command, 0).err


def test_seeds_find_their_folder_when_a_release_has_other_keys(cli, monkeypatch):
    ship(monkeypatch)
    file = written("run.json", tuned.shipped_config("dqn", "CartPole-v1").values)
    first = Path(cli("train", "--config", file, "--seeds", 0).values["study_dir"])
    older = first.rename(first.with_name("dqn-CartPole-v1-01234567"))
    source = read_config(Path(file))
    assert plan_seeds(source, (0, 1), None).folder == older
    source.set("algo_kwargs.gamma=0.5")
    assert plan_seeds(source, (0, 1), None).folder != older


def test_a_full_disk_ends_a_study_with_one_message(cli, monkeypatch):
    def full(path, text):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(running, "write_text", full)
    outcome = cli("train", "dqn", "CartPole-v1", "--seeds", 0)
    assert (outcome.status, os.strerror(errno.ENOSPC) in outcome.err) == (1, True)


def test_runs_wait_in_the_queue_of_a_cluster_where_its_autoscaler_sees_them(monkeypatch):
    source = ConfigSource("", {"algo": "dqn", "env_id": "CartPole-v1"})
    jobs = plan_seeds(source, (0, 1, 2), None).jobs
    all_asked = threading.Barrier(len(jobs) + 1)

    class OneCore(InProcess):
        def __init__(self, address, imports, root):
            pass

        def run(self, job, stop):
            all_asked.wait(60)
            return Outcome()

    module = types.SimpleNamespace(RayPool=OneCore)
    monkeypatch.setitem(sys.modules, "rl_training.studies.cluster", module)
    with scheduler.Scheduler([], "somewhere", None) as on_ray:
        for job in jobs:
            on_ray.submit(job)
        all_asked.wait(60)
        assert not on_ray.idle()


def test_seeds_are_the_runs_that_train_gives_and_are_not_repeated(cli):
    file = written("run.json", BASE | {"algo": "dqn", "env_id": "CartPole-v1"})
    first = cli("train", "--config", file, "--seeds", "3,4")
    study = Path(first.values["study_dir"])
    assert (first.status, first.values["finished"]) == (0, "2"), first.err
    assert "Final scores" in first.err
    for seed in (3, 4):
        alone = cli("train", "--config", file, f"--set=seed={seed}", "--set=threads=1")
        assert same_run(study / f"seed{seed}", alone.values["run_dir"])
    stamps = {path: path.stat().st_mtime_ns for path in study.glob("seed*/**/*.*")}
    assert cli("train", "--config", file, "--seeds", "3-4").out == first.out
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    other = cli("train", "--config", file, "--seeds", 3, "--run-dir", study, "--set=num_envs=2")
    assert (other.status, "num_envs is 1, not 2" in other.err) == (2, True)
    with sole_writer(study):
        assert "in use" in cli("train", "--config", file, "--seeds", 3).err


def test_a_failed_run_shows_and_stops_no_other(cli):
    variants = {"broken": {"env_kwargs": {"fault": "raise", "fault_at": 150}}, "<b>sound": {}}
    values = {
        "variants": variants,
        "envs": ["Drift-v0"],
        "seeds": 0,
        "base": BASE | {"algo": "dqn"},
    }
    command = ["study", "--config", written("mine.json", values), "--import", "tests.tasks"]
    outcome = cli(*command, "--workers", 1)
    assert (outcome.status, outcome.values["finished"], outcome.values["failed"]) == (1, "1", "1")
    assert "step 150" in outcome.values["error"]
    assert "error: broken on Drift-v0, seed 0" in outcome.err
    assert "ZeroDivisionError" in Path("runs/mine/broken/Drift-v0/seed0/log.txt").read_text()
    assert "motor burned out" in cli("report", "runs/mine").err
    again = cli(*command)  # its new environment does not get as far as the fault
    assert (again.status, again.values["finished"]) == (0, "2")
    assert "1 are finished already" in again.err
    if sys.platform == "linux":
        log = Path("runs/mine/broken/Drift-v0/seed0/log.txt").read_text()
        assert 0.1 < float(log.rpartition("Peak memory: ")[2].removesuffix(" GB.\n")) < 8


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (subprocess.Popen.kill, 1 if sys.platform == "win32" else -9),
        pytest.param(lambda driver: driver.send_signal(signal.SIGINT), 130, marks=SENDS_SIGNALS),
    ],
    ids=["killed", "interrupted"],
)
def test_a_study_goes_on_after_its_driver_is_stopped(cli, stop, status):
    train = ["train", "--config", gated_config(), "--set=total_timesteps=3000"]
    seeds = [*train, "--seeds", "0,1", "--run-dir", "study"]
    with subprocess.Popen([sys.executable, "-m", "rl_training", *seeds]) as driver:
        wait_until(lambda: any(Path().glob("waiting-*")))
        stop(driver)
        Path("gate").touch()
    assert driver.returncode == status
    assert cli(*seeds).values["finished"] == "2"
    for seed in (0, 1):
        alone = cli(*train, f"--set=seed={seed}", "--set=threads=1").values["run_dir"]
        assert same_run(f"study/seed{seed}", alone)


def test_each_layer_changes_only_the_keys_that_it_names():
    written("own.yaml", "algo: c51\nenv_id: Acrobot-v1\nnum_envs: 3")
    text = """
    algos: [dqn]
    variants:
      wide: {algo: dqn, Algo-Kwargs: {Gamma: 0.5}, envs: {Acrobot-v1: {algo_kwargs: {n_step: 4}}}}
      filed: {config: own.yaml, threads: 2}
    envs: {CartPole-v1: {total_timesteps: 7}, Acrobot-v1: }
    seeds: [5]
    base: {total_timesteps: 9, algo_kwargs: {gamma: 0.9, n_step: 2}}
    """
    jobs = plan_study(read_config(Path(written("s.yaml", text))), None, None).jobs
    keys = ("gamma", "n_step", "double")
    found = [(j.config.total_timesteps, *map(j.config.algo_kwargs.get, keys)) for j in jobs[:4]]
    assert found == [(7, 0.9, 2, True), (9, 0.9, 2, None), (7, 0.5, 2, True), (9, 0.5, 4, None)]
    filed = jobs[4].config
    assert (filed.algo, filed.env_id, filed.num_envs, filed.threads) == ("c51", "CartPole-v1", 3, 2)
    assert (jobs[0].config.seed, jobs[0].config.threads) == (5, 1)


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("studies/*.yaml"), *ROOT.glob("benchmarks/studies/*.yaml")]),
    ids=lambda path: path.stem,
)
def test_shipped_studies_can_be_planned(path):
    source = read_config(path)
    if "LunarLander-v3" in source.values.get("envs", ()):
        pytest.importorskip("Box2D")
    if path.stem.startswith("auto_control"):
        pytest.importorskip("shimmy")
    if "space" in source.values:
        assert Space(source, TuneConfig(**source.values)).base.env_id
    else:
        assert plan_study(source, None, None).jobs


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("algos: [dqn]", "envs is required"),
        ("algos: [dqn]\nenvs: [CartPole-v1]\nseed: 3", "line 3: seed is not a known key"),
        ("algos: [dqn]\nenvs: [CartPole-v1]\nseeds: [1, 1]", "none twice"),
        ("algos: [dqn, dqn]\nenvs: [CartPole-v1]", "different names"),
        ("algos: [dqm]\nenvs: [CartPole-v1]", "Did you mean 'dqn'"),
        ("algos: [td3]\nenvs: [CartPole-v1]", "td3 on CartPole-v1: algo: td3 needs"),
        (
            "algos: [dqn]\nenvs: [CartPole-v1]\nbase:\n  algo_kwargs:\n    v_max: 1",
            "line 5: dqn on",
        ),
        ("algos: [dqn]\nenvs: [CartPole-v1]\nbase: {seed: 1}", "Use seeds"),
        ("variants: [a]\nenvs: [CartPole-v1]", "algo is required"),
        ("variants: [a b, A/b]\nenvs: [CartPole-v1]\nbase: {algo: dqn}", "share a folder"),
        ("algos: {dqn: {envs: {Other-v0: {}}}}\nenvs: [CartPole-v1]", "some of CartPole-v1"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(cli, text, cause):
    outcome = cli("study", "--config", written("bad.yaml", text))
    assert (outcome.status, Path("runs").exists()) == (2, False)
    assert cause in outcome.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seeds", "1,1"], "twice"),
        (["--seeds", "4-1"], "like 0,1,2"),
        (["--seeds", "0-99999999999"], "like 0,1,2"),
        (["--workers", "2"], "needs --seeds"),
        (["--ray", "local"], "not the address"),
        (["--seeds", "0", "--ray", "local"], "not the address"),
    ],
)
def test_bad_flags_are_refused(cli, flags, cause):
    outcome = cli("train", "dqn", "CartPole-v1", *flags)
    assert (outcome.status, Path("runs").exists()) == (2, False)
    assert cause in outcome.err


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [({"format": "rl-training study", "format_version": 99}, "newer"), ("{", "damaged")],
)
def test_a_manifest_that_cannot_be_read_is_left_alone(cli, manifest, cause):
    before = Path(written("study.json", manifest)).read_text()
    outcome = cli("train", "dqn", "CartPole-v1", "--seeds", 0, "--run-dir", ".")
    assert (outcome.status, cause in outcome.err) == (2, True)
    assert Path("study.json").read_text() == before
