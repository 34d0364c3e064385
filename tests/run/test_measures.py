import json
import sys
import types
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from rich.console import Console

import rl_training
from rl_training import Callback
from rl_training.agents.diagnostics import diagnostics
from rl_training.errors import ConfigError, InputError, TrainingError, TrainingWarning
from rl_training.run import loop
from tests.helpers import metric_lines, same_run
from tests.tasks import Drift, Ring

KEYS = {"cost": "sum", "heat": "mean", "level": "last"}
TRUE = {"cost": 6, "heat": 3, "level": 5, "success_rate": 1}


class Metered(Ring):
    """Five steps. `cost` comes on the second and the fourth, and success on the last."""

    def __init__(self):
        super().__init__(limit=5)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"cost": 1000, "heat": 1000, "level": 1000}

    def step(self, action):
        *result, _ = super().step(action)
        info = {"heat": self.steps, "level": self.steps, "is_success": self.steps == 5}
        return *result, info | ({} if self.steps % 2 else {"cost": self.steps})


class Costly(Drift):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": abs(float(self.position[0])), "is_success": self.steps > 6}


gym.register("Costly-v0", Costly)


def idle(obs):
    return 0


def vector(mode):
    return lambda: SyncVectorEnv([Metered] * 3, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Metered, *map(vector, AutoresetMode)])
def test_measures_are_the_true_ones(small, env):
    metrics = small(env=env, info_keys=KEYS).learn().metrics
    for name, value in TRUE.items():
        assert metrics[f"episode_{name}"] == metrics[f"eval_{name}"] == value


def test_measures_and_logged_values_resume_exactly(small):
    class Logging(Callback):
        def __init__(self, stop_at=None):
            self.stop_at = stop_at

        def on_step(self, model, metrics):
            if metrics["total_steps"] % 30 == 1:
                model.log(own=metrics["reward"])
            if metrics["total_steps"] == self.stop_at:
                model.stop()

    keys = {"env_id": "Costly-v0", "info_keys": {"cost": "mean"}, "num_envs": 3}
    whole, parted = (small(**keys).learn(callbacks=Logging(at)).run_dir for at in (None, 65))
    rl_training.load(parted).learn(callbacks=Logging())
    assert same_run(whole, parted)
    assert [step for step, line in metric_lines(whole) if "own" in line] == [20, 40, 80, 100]


def test_on_step_sees_every_step_and_changes_nothing(small):
    seen = []
    callback = types.SimpleNamespace(on_step=lambda model, metrics: seen.append(metrics))
    assert same_run(small().learn(callbacks=callback).run_dir, small().learn().run_dir)
    assert [metrics["total_steps"] for metrics in seen] == list(range(1, 121))


@pytest.mark.parametrize(("metric", "best"), [("-eval_cost", min), ("cost", max)])
def test_the_best_checkpoint_follows_best_metric(small, metric, best):
    keys = {"info_keys": {"cost": "sum"}, "best_metric": metric, "eval_interval": 20}
    result = small(env_id="Costly-v0", **keys).learn()
    costs = [line["eval_cost"] for _, line in metric_lines(result.run_dir)]
    assert len(set(costs)) > 1
    assert rl_training.load(result.best_checkpoint_path).evaluate()["eval_cost"] == best(costs)


def test_mistakes_are_named(small):
    with pytest.raises(ConfigError, match="Did you mean 'eval_cost'"):
        small(info_keys={"cost": "sum"}, best_metric="-eval_cots")
    with pytest.raises(ConfigError, match="sum, mean or last"):
        small(info_keys={"cost": "total"})
    with pytest.warns(TrainingWarning, match="cots"):
        small(env=Costly, info_keys={"cots": "sum"}).learn()
    with pytest.raises(InputError, match="own metrics"):
        small().log(loss=1)
    with pytest.raises(InputError, match="mine must be finite"):
        small().log(mine=float("nan"))
    with pytest.raises(TrainingError, match="policy failed"):
        small().evaluate(policy=lambda obs: 1 / 0)


def test_a_fixed_policy_plays_the_same_episodes_and_reaches_the_report(small, cli):
    model = small(env_id="Costly-v0", info_keys={"cost": "sum"})
    assert model.add_baseline("<b>$own", model.predict) == model.evaluate()
    folder = model.learn().run_dir
    sys.modules["controllers"] = types.SimpleNamespace(idle=idle)
    scored = cli("eval", "--checkpoint", folder, "--policy", "controllers:idle")
    assert json.loads(scored.values["metrics"]) == model.evaluate(policy=idle)
    made = cli("report", folder, "--figures", "paper", "--figure-format", "svg", "--csv", "a.csv")
    assert made.status == 0
    (figure,) = Path("paper").glob("*eval_cost.svg")
    assert all(name in figure.read_text() for name in ("&lt;b&gt;$own", "idle"))
    assert "final eval_cost" in Path("a.csv").read_text()
    assert "<b>$own" not in Path("report.html").read_text(encoding="utf-8")


def test_progress_is_shown_when_asked_for_or_watched(small, capsys, monkeypatch):
    small().learn()
    assert not capsys.readouterr().err
    small(eval_interval=0).learn(progress=True)
    assert "step       120" in capsys.readouterr().err
    monkeypatch.setattr(Console, "is_terminal", True)
    small().learn()
    assert "120/120" in capsys.readouterr().err


def test_progress_in_a_notebook_is_one_output(small, monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda data, raw: shown.append(data["text/html"]))
    display = types.SimpleNamespace(display=lambda data, raw, display_id: handle)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    small().learn()
    assert shown[-1].startswith('<progress value="120" max="120">')


def test_dead_units_and_clipped_targets_are_counted(small):
    model = small("c51", {"v_min": 50, "v_max": 60, "gamma": 0.5, "learning_rate": 1e-9}, env=Ring)
    layers = model.agent.networks["q"].head.layers
    layers[0].bias.data.fill_(100)[:4] = -100
    layers[1].bias.data.fill_(1e4)
    with pytest.warns(TrainingWarning, match="outside"):
        metrics = model.learn().metrics
    assert (metrics["dead_units"], metrics["clipped_targets"]) == pytest.approx((4 / 16, 1))


def test_diagnostics_come_in_the_first_line_after_each_interval(small, monkeypatch):
    monkeypatch.setattr(loop, "_DIAGNOSTICS_INTERVAL", 100)
    lines = metric_lines(small(eval_interval=0, log_interval=64).learn(320).run_dir)
    assert [step for step, metrics in lines if "dead_units" in metrics] == [128, 256, 320]


def test_evaluation_compiles_nothing_for_further_episodes(small, monkeypatch):
    model = small()
    first = model.evaluate(num_episodes=3, seed=0)
    monkeypatch.setattr("rl_training.envs.steps.compiled", None)
    assert model.evaluate(num_episodes=3, seed=0) == first


def test_diagnostics_leave_torchs_threads_asleep(small):
    model, threads = small("c51", threads=2), set()
    model.learn()
    layer = model.agent.networks["q"].head.layers[0]
    layer.register_forward_hook(lambda *_: threads.add(torch.get_num_threads()))
    assert "clipped_targets" in diagnostics(model.agent.executor, model.agent.replay)
    assert threads == {1}
