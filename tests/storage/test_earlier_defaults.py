"""A run of format 2 keeps the defaults and the conventions that it was trained under."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_training
from rl_training.errors import TrainingWarning
from tests.helpers import metric_lines
from tests.storage.keep_defaults import ARCHIVE, RUNS, SMALL, STACK, answer
from tests.tasks import Drift, Unseeded

pytestmark = pytest.mark.filterwarnings("ignore:Training goes on .* not bit for bit")


@pytest.fixture(autouse=True)
def files():
    shutil.unpack_archive(ARCHIVE)


@pytest.mark.parametrize("name", RUNS)
def test_it_answers_and_goes_on_as_it_did(name):
    kept = json.loads(Path(f"{name}.json").read_text())
    model = rl_training.load(f"{name}.safetensors", env=RUNS[name][1])
    np.testing.assert_allclose(answer(model, name), kept["answer"], atol=1e-5)
    model = rl_training.load(model.save("again"), env=RUNS[name][1])
    step, metrics = metric_lines(model.learn().run_dir)[-1]
    assert [step, metrics] == [kept["last"][0], pytest.approx(kept["last"][1], rel=1e-3, abs=1e-6)]


def test_auto_keeps_its_schedules_past_its_total():
    model = rl_training.load("auto.safetensors", env=Drift)
    model.learn(100)
    assert model.config.algo_kwargs["schedule_steps"] == 80


def test_its_wrappers_are_exported_only_through_a_new_run(cli):
    pytest.importorskip("onnx")
    outcome = cli("export", "--checkpoint", "wrappers.safetensors")
    assert (outcome.status, "FrameStackObservation" in outcome.err) == (2, True)
    old = rl_training.load("wrappers.safetensors")
    new = rl_training.DQN(
        env=Drift, wrappers=STACK, algo_kwargs=SMALL, init_from="wrappers.safetensors"
    )
    statistics, reading = old._run.state.rollout.statistics(), np.float32([0.1, -0.4, 0.3])
    mean, variance = (statistics[f"NormalizeObservation0.obs_rms.{x}"] for x in ("mean", "var"))
    wrapped = (reading - mean) / np.sqrt(variance + 1e-8)
    np.testing.assert_allclose(new.q_values(reading), old.q_values(wrapped), atol=1e-6)


def test_no_old_command_goes_to_a_machine_that_has_moved():
    machine = Unseeded()
    model = rl_training.load("support.safetensors", env=lambda: machine, eval_env=Drift)
    with pytest.warns(TrainingWarning, match="could not be replayed"):
        model.learn(43)
    assert machine.all_steps == 3


def test_an_agent_with_todays_defaults_can_start_from_it():
    old = rl_training.load("support.safetensors")
    new = rl_training.C51(env=Drift, algo_kwargs=SMALL, init_from="support.safetensors")
    assert answer(new, "support") == pytest.approx(answer(old, "support"), abs=1e-6)
    assert (new.config.algo_kwargs["v_max"], new.config.algo_kwargs["normalize_obs"]) == (10, False)
