import runpy
import sys
from pathlib import Path

import pytest

from rl_training import ManagedAlgorithm
from rl_training.errors import ConfigError
from rl_training.experiment.registry import get_algorithm_spec
from tests.helpers import ROOT, metric_lines, stored_arrays

EXAMPLES = ROOT / "examples"

CARTPOLE = {"n_step": 3, "target_update_interval": 100}
PENDULUM = {"gamma": 0.95, "learning_rate": 3e-3, "learning_starts": 500}
PENDULUM |= {"initial_temperature": 0.2}
PAPERS = {
    "munchausen_dqn": ("CartPole-v1", CARTPOLE | {"exploration_steps": 3_000}),
    "discrete_sac": ("CartPole-v1", CARTPOLE),
    "tqc": ("Pendulum-v1", PENDULUM | {"ensemble_size": 2, "tau": 0.02}),
    "crossq": ("Pendulum-v1", PENDULUM),
}
# The most steps, the return that ends training, and the bar for fresh episodes. Random actions
# score about 22 on CartPole and -1,200 on Pendulum.
BARS = {"CartPole-v1": (30_000, 250, 100), "Pendulum-v1": (15_000, -200, -500)}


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


def test_the_heater_is_scored_beside_its_controller(run):
    out = run("water_heater.py", "--total-timesteps", 300, "--output-dir", "out")
    (folder,) = Path("out").iterdir()
    assert "eval_energy" in out.partition("PI")[2]
    assert "PI" in (folder / "baselines.json").read_text()


@pytest.mark.parametrize("name", PAPERS)
def test_an_algorithm_from_a_paper_learns_compiled(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    env_id, settings = PAPERS[name]
    steps, stop_return, bar = BARS[env_id]
    model = ManagedAlgorithm(
        algo=name,
        env_id=env_id,
        backend="fused",
        threads=1,
        total_timesteps=steps,
        eval_interval=1_000,
        stop_return=stop_return,
        algo_kwargs={"hidden_sizes": [64, 64], "batch_size": 64, **settings},
    )
    model.learn()
    assert model.evaluate(num_episodes=20, seed=1_000)["eval_return_mean"] > bar


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("munchausen_dqn", "dueling", True),
        ("discrete_sac", "exploration", "epsilon_greedy"),
        ("soft_dqn", "munchausen", True),
        ("tqc", "layer_norm", True),
        ("tqc", "dropped_quantiles", 25),
        ("crossq", "tau", 0.1),
    ],
)
def test_an_algorithm_from_a_paper_refuses_what_it_cannot_honour(name, key, value):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    env_id = PAPERS[name][0] if name in PAPERS else "CartPole-v1"
    with pytest.raises(ConfigError, match=f"algo_kwargs.{key}"):
        ManagedAlgorithm(algo=name, env_id=env_id, algo_kwargs={key: value})


@pytest.mark.parametrize("name", ["discrete_sac", "tqc", "crossq"])
def test_weight_decay_spares_a_learned_temperature(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    spec = get_algorithm_spec(name)
    learner = spec.learner(spec.settings(hidden_sizes=[4], weight_decay=0.5), 3, 2)
    assert (learner.actor.weight_decay, learner.temperature.weight_decay) == (0.5, 0)


@pytest.mark.parametrize("name", ["huber_dqn", "soft_dqn", *PAPERS])
def test_an_algorithm_from_outside_gets_the_commands_and_exact_resume(cli, monkeypatch, name):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, name, raising=False)
    env_id = PAPERS[name][0] if name in PAPERS else "CartPole-v1"
    train = ["train", name, env_id, "--import", name, "--set=algo_kwargs.learning_starts=50"]
    train += ["--set=algo_kwargs.hidden_sizes=[32,32]", "--set=algo_kwargs.batch_size=32"]
    whole = cli(*train, "--total-timesteps", 200).values
    folder = cli(*train, "--total-timesteps", 120).values["run_dir"]
    resumed = cli("resume", "--checkpoint", folder, "--total-timesteps", 200).values
    assert whole["backend"] == "fused"
    assert metric_lines(folder)[-1][1]["updates"] > 100
    assert stored_arrays(resumed["checkpoint_path"]) == stored_arrays(whole["checkpoint_path"])
    assert "eval_return_mean" in cli("eval", "--checkpoint", folder).out


@pytest.mark.parametrize("name", ["huber_dqn", "soft_dqn", *PAPERS])
def test_an_algorithm_from_outside_runs_as_a_script(run, name):
    assert "loss'" in run(f"{name}.py", "--total-timesteps", 1020)
