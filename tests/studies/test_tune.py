import errno
import subprocess
import sys
from pathlib import Path
from unittest import mock

import optuna
import pytest

import rl_training
from rl_training import TrainConfig
from rl_training.config.reading import read_config
from rl_training.config.study import TuneConfig
from rl_training.studies import tuned
from rl_training.studies.jobs import Outcome
from rl_training.studies.scheduler import Scheduler
from rl_training.studies.space import Space
from rl_training.studies.tuning import Search
from tests.helpers import append_metrics, same_run, wait_until
from tests.studies.test_study import BASE, InProcess, gated_config, ship, written

CARTPOLE = BASE | {"algo": "dqn", "env_id": "CartPole-v1"}


def trials(folder):
    return optuna.load_study(
        study_name="search", storage=f"sqlite:///{folder}/optuna.sqlite"
    ).trials


def test_a_killed_search_goes_on_and_its_winner_is_ready_to_train(cli):
    space = {"algo_kwargs.learning_rate": {"low": 1e-4, "high": 0.1, "log": True}}
    space |= {
        "algo_kwargs.hidden_sizes": [[4], [5, 5]],
        "algo_kwargs.n_step": {"low": 1, "high": 4},
    }
    values = {"base": {"config": gated_config()}, "space": space, "trials": 2}
    command = ["tune", "--config", written("t.json", values | {"seeds": [0], "check_seeds": [7]})]
    with subprocess.Popen([sys.executable, "-m", "rl_training", *command]) as driver:
        wait_until(lambda: any(Path().glob("waiting-*")))
        driver.kill()
    broken = trials("runs/t")[0]
    Path("gate").touch()

    outcome = cli(*command)
    assert outcome.status == 0, outcome.err
    finished = trials("runs/t")
    assert [trial.state.name for trial in finished] == ["COMPLETE"] * 2
    assert (broken.state.name, broken.params) == ("RUNNING", finished[0].params)
    best = max(finished, key=lambda trial: trial.value)
    config = TrainConfig.from_file(outcome.values["best_config_path"])
    assert config.algo_kwargs["learning_rate"] == best.params["algo_kwargs.learning_rate"]
    alone = cli("train", "--config", outcome.values["best_config_path"], "--set=seed=7").values
    assert same_run(alone["run_dir"], f"runs/t/check/trial{best.number}/seed7")
    assert cli(*command).out == outcome.out
    written("t.json", values | {"seeds": [1]})
    assert "another seeds" in cli(*command).err


def small_search(**changes):
    values = {"base": {"algo": "dqn", "env_id": "CartPole-v1"}, "trials": 1}
    values |= {"space": {"algo_kwargs.n_step": [1, 3]}, "seeds": [0], "check_seeds": [1]}
    return ["tune", "--config", written("t.json", values | changes)]


def test_a_trial_outlasts_killed_workers_and_a_full_disk(cli, monkeypatch):
    ship(monkeypatch)
    monkeypatch.setattr(InProcess, "losses", [2, 4, 6, 8, 10])
    given_up = cli(*small_search())
    assert (given_up.status, "Trial 0 is left unfinished" in given_up.err) == (1, True)
    assert rl_training.load("runs/t/trials/trial0/seed0").total_steps == 10
    with monkeypatch.context() as full:
        full.setattr(InProcess, "run", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        assert "left unfinished. OSError" in cli(*small_search()).err
    monkeypatch.setattr(InProcess, "losses", [12])
    outcome = cli(*small_search())
    assert (outcome.status, "goes on from its last checkpoint" in outcome.err) == (0, True)
    assert [trial.state.name for trial in trials("runs/t")] == ["COMPLETE"]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_search_keeps_its_tuned_config_and_its_database_in_any_folder(cli, monkeypatch, recorded):
    folder = Path("my%20runs #1" + "?" * (sys.platform != "win32"))
    ship(monkeypatch, gamma=0.5)
    first = cli(*small_search(), "--run-dir", folder)
    assert (first.status, (folder / "optuna.sqlite").exists()) == (0, True), first.err
    assert set(Path().iterdir()) == {folder, Path("t.json")}
    if not recorded:
        (folder / tuned.FILE).unlink()
    ship(monkeypatch, gamma=0.9)
    assert cli(*small_search(), "--run-dir", folder).out == first.out


class Formula:
    """A pool whose runs score minus their distance from gamma = 0.7, and fail above 0.85."""

    def cores(self):
        return 1

    def run(self, job, stop):
        gamma = job.config.algo_kwargs["gamma"]
        job.folder.path.mkdir(parents=True, exist_ok=True)
        for step in (50, 100, 150, 200):
            append_metrics(
                job.folder, step, {"eval_return_mean": job.config.seed - abs(gamma - 0.7)}
            )
        object.__setattr__(job, "finished", dict)
        return Outcome("It diverged." if gamma > 0.85 else None)

    def close(self):
        pass


def test_the_search_finds_an_optimum_prunes_and_outlives_failures():
    space = {"algo_kwargs.gamma": {"low": 0.0, "high": 1.0}}
    source = read_config(Path(written("t.json", {"base": CARTPOLE, "space": space, "trials": 30})))
    tune = TuneConfig(**source.values)
    with Scheduler([], None, None) as scheduler:
        scheduler._pool = Formula()
        search = Search(tune, Space(source, tune), Path.cwd())
        search.run(scheduler)
    by_state = {trial.state.name: trial for trial in trials(".")}
    assert set(by_state) == {"COMPLETE", "PRUNED", "FAIL"}
    best = max((t for t in trials(".") if t.state.name == "COMPLETE"), key=lambda t: t.value)
    assert best.params["algo_kwargs.gamma"] == pytest.approx(0.7, abs=0.03)
    assert best.value == pytest.approx(0.5 - abs(best.params["algo_kwargs.gamma"] - 0.7))


def test_a_key_that_the_others_make_idle_is_left_out():
    space = {"algo_kwargs.prioritized": [False, True], "algo_kwargs.priority_alpha": [0.2]}
    source = read_config(Path(written("t.json", {"base": CARTPOLE, "space": space})))
    space = Space(source, TuneConfig(**source.values))
    for on in (False, True):
        config, point = space.at({"algo_kwargs.prioritized": on, "algo_kwargs.priority_alpha": 0.2})
        assert ("priority_alpha" in config.algo_kwargs, len(point)) == (on, 1 + on)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"space": {"algo_kwargs.gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"space": {"algo_kwargs.gamma": {"low": 0.5, "high": 2}}}, "at most 1"),
        ({"space": {"algo_kwargs.gamma": {"low": 0, "high": 0.5, "log": True}}}, "above 0"),
        ({"space": {"algo_kwargs.gamma": 0.9}}, "list of different choices"),
        ({"space": {"algo_kwargs.priority_alpha": [0.2]}}, "prioritized is false"),
        ({"space": {"seed": [1, 2]}}, "Use seeds"),
        ({"space": {}}, "needs keys"),
        ({"check_seeds": [1]}, "fresh"),
        ({"base": CARTPOLE | {"eval_interval": 0, "stop_return": None}}, "scored by"),
    ],
)
def test_a_bad_search_is_refused_before_it_begins(cli, changes, cause):
    values = {"base": CARTPOLE, "space": {"num_envs": [1, 2]}} | changes
    outcome = cli("tune", "--config", written("t.json", values))
    assert (outcome.status, Path("runs").exists()) == (2, False)
    assert cause in outcome.err


def test_a_search_goes_on_with_another_thread_count(cli, monkeypatch):
    ship(monkeypatch)
    assert cli(*small_search()).status == 0
    base = {"algo": "dqn", "env_id": "CartPole-v1", "threads": 2}
    outcome = cli(*small_search(base=base, trials=2))
    assert (outcome.status, len(trials("runs/t"))) == (0, 2), outcome.err
