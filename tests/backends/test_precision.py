"""`precision`: what `auto` takes, what a run records, and that bfloat16 learns the true values."""

import json
from pathlib import Path

import numpy as np
import pytest

import rl_training
from rl_training import DQNAgent, SACAgent, TrainConfig
from rl_training.agents import saving
from rl_training.algorithms import DQNLearner, DQNSettings, dqn_loss
from rl_training.backends import executor, precision
from rl_training.compiler.targets.target import PAIRS, Target
from rl_training.errors import ConfigError, TrainingWarning
from rl_training.experiment.registry import AlgorithmSpec, get_algorithm_spec, register_algorithm
from tests.algorithms.test_true_values import critic_values, learned
from tests.compiler.planting import plant as plant
from tests.helpers import is_continuous, parameters
from tests.tasks import Ring

pytestmark = pytest.mark.filterwarnings("ignore:This CPU has no bfloat16")

WIDE = {"hidden_sizes": [64, 64], "batch_size": 64}
LARGE = {"hidden_sizes": [512, 512], "batch_size": 256, "buffer_capacity": 1_000}
ZEN_5 = Target.of("x86_64-unknown-linux-gnu", "znver5", f"+avx512f,+{PAIRS}")
ZEN_3 = Target.of("x86_64-unknown-linux-gnu", "znver3", "+avx2")


class Empty(DQNLearner):
    pass


class Own(DQNLearner):
    def learn(self, batch):
        return super().learn(batch)


def wavy_loss(q, *rest):
    return dqn_loss(q, *rest) + q.cosh()


@pytest.fixture(autouse=True)
def algorithms(own_folder_and_registry):
    register_algorithm(get_algorithm_spec("dqn").derive("wavy", loss_fn=wavy_loss))
    register_algorithm(AlgorithmSpec("empty", DQNSettings, Empty))
    register_algorithm(AlgorithmSpec("own", DQNSettings, Own))


@pytest.mark.parametrize("algo", ["dqn", "c51", "td3", "sac"])
def test_bfloat16_learns_the_true_values(algo):
    continuous, states = is_continuous(algo), np.eye(4, dtype=np.float32)
    model = learned(algo, "fused", lambda: Ring(continuous, 5), 900, precision="bfloat16", **WIDE)
    values = critic_values(model, states) if continuous else model.q_values(states)
    assert model.agent.precision == "bfloat16"
    np.testing.assert_allclose(values - Ring(limit=5).true_values(0.7)[:, None], 0, atol=0.06)


@pytest.mark.parametrize(
    ("cpu", "algo", "keys", "options", "taken"),
    [
        (ZEN_5, "dqn", LARGE, {}, "bfloat16"),
        (ZEN_5, "empty", LARGE, {}, "bfloat16"),
        (ZEN_5, "own", LARGE, {}, "float32"),
        (ZEN_5, "wavy", LARGE, {}, "float32"),
        (ZEN_5, "dqn", WIDE, {}, "float32"),
        (ZEN_5, "dqn", LARGE, {"backend": "torch"}, "float32"),
        (ZEN_3, "dqn", LARGE, {}, "float32"),
    ],
)
def test_what_auto_takes(small, monkeypatch, cpu, algo, keys, options, taken):
    monkeypatch.setattr(precision, "host_target", lambda: cpu)
    assert small(algo, algo_kwargs=keys, **options).agent.precision == taken


def test_a_finding_that_enlarges_the_networks_keeps_the_precision(small, monkeypatch):
    monkeypatch.setattr(precision, "host_target", lambda: ZEN_5)
    parts = small("dqn", algo_kwargs=WIDE).agent.parts
    assert parts.revised(parts.settings.replace(**LARGE)).executor.precision == "float32"


def test_a_run_records_it_and_resumes_bit_for_bit_with_any_threads(small):
    whole, cut, exact = (
        small("dqn", algo_kwargs=WIDE, precision=name, threads=1)
        for name in ("bfloat16", "bfloat16", "float32")
    )
    whole.learn(300), exact.learn(300)
    folder = cut.learn(200).run_dir
    assert json.loads((folder / "metadata.json").read_text())["precision"] == "bfloat16"
    resumed = rl_training.load(folder, threads=3)
    resumed.learn(300)
    assert parameters(resumed) == parameters(whole) != parameters(exact)


def test_on_a_cpu_without_it_a_run_goes_on_in_float32_with_one_message(small, monkeypatch):
    folder = small("dqn", algo_kwargs=WIDE, precision="bfloat16").learn(200).run_dir
    monkeypatch.setattr(saving, "cpu_name", lambda: "a Zen 3")
    monkeypatch.setattr(saving, "target_for", lambda name: ZEN_3.in_bfloat16())
    with pytest.warns(TrainingWarning, match="precision bfloat16 is now float32") as caught:
        (model := rl_training.load(folder)).learn(300)
    assert (len(caught), model.agent.precision, model.agent.total_steps) == (1, "float32", 300)


def test_a_new_run_is_told_of_emulation(monkeypatch):
    monkeypatch.setattr(executor, "target_for", lambda name: ZEN_3.in_bfloat16())
    with pytest.warns(TrainingWarning, match="emulated"):
        SACAgent(3, 1, precision="bfloat16")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_stays_in_float32_unless_asked(monkeypatch, version):
    path = Path(__file__).parents[1] / "fixtures" / f"format-{version}.safetensors"
    monkeypatch.setattr(precision, "host_target", lambda: ZEN_5)
    monkeypatch.setattr(precision, "_WORK_FOR_BFLOAT16", 0)
    kept, asked = rl_training.load(path), rl_training.load(path, precision="bfloat16")
    assert (kept.agent.precision, kept.config.precision) == ("float32", "float32")
    assert (asked.agent.precision, asked.config.precision) == ("bfloat16", "bfloat16")


def test_the_check_against_torch_allows_for_it_and_changes_nothing(small):
    plain, checked = (small("dqn", algo_kwargs=WIDE, precision="bfloat16") for _ in range(2))
    assert checked.agent.networks  # from now on, it is held to torch
    plain.learn(300), checked.learn(300)
    assert (checked.agent.backend, parameters(checked)) == ("fused", parameters(plain))


def test_the_check_still_finds_a_wrong_gradient(small, plant):
    plant("sinh", lambda y, x: y * 1.5)
    model = small("wavy", algo_kwargs=WIDE, precision="bfloat16")
    with pytest.warns(TrainingWarning, match="run in float32 on the torch.*other results"):
        model.learn()
    assert model.agent.precision == "float32"


def test_it_is_refused_where_it_would_be_ignored():
    with pytest.raises(ConfigError, match="bfloat16 with backend: torch"):
        DQNAgent(4, 2, precision="bfloat16", backend="torch")
    with pytest.raises(ConfigError, match="bfloat16 with device: cuda"):
        TrainConfig(algo="dqn", precision="bfloat16", device="cuda")
