"""A run knows its environments, and what its folder says is true."""

import functools
import json
import os

import pytest
from gymnasium import spaces

import rl_training
from rl_training import Callback, TrainConfig
from rl_training.envs.identity import identity
from rl_training.errors import ConfigError, InputError, TrainingWarning
from rl_training.run import state
from tests.helpers import metric_lines
from tests.tasks import Bandit, Drift


def paying(amount):
    return lambda: Bandit(spaces.Discrete(2), lambda action, rng: amount)


def test_environment_functions_are_told_apart_by_code_and_values():
    class Plain(Drift):
        pay = 1

    class Rich(Plain):
        pay = 101

    partials = [functools.partial(Drift, fault_at=n) for n in (1, 2)]
    factories = [paying(1), paying(2), Plain, Rich, lambda: Drift(), lambda: Drift(True), *partials]
    assert len({identity(factory) for factory in factories}) == len(factories)
    assert identity(paying(1)) == identity(paying(1))


def test_the_best_checkpoint_is_of_the_task_that_is_being_learned(small):
    first = small(env=paying(2.0), restore_env=False).learn(80)
    with pytest.warns(TrainingWarning, match="scored 2 there, and 1 here"):
        second = rl_training.load(first.run_dir, env=paying(1.0)).learn(160)
    assert second.metrics["best_eval_return"] == 1
    results = (first, second)
    assert [rl_training.load(r.best_checkpoint_path).total_steps for r in results] == [40, 120]
    records = [json.loads((r.run_dir / "environment.json").read_text()) for r in results]
    assert [record["env"] for record in records] == [identity(paying(x)) for x in (2.0, 1.0)]


def test_another_function_for_the_same_task_goes_on_in_the_same_folder(small):
    first = small(env=Drift).learn(80)
    assert rl_training.load(first.run_dir, env=lambda: Drift()).learn(120).run_dir == first.run_dir


@pytest.mark.parametrize("key", ["env", "eval_env"])
def test_an_environment_that_is_not_given_again_is_warned_of(small, key):
    model = small(env_id="Drift-v0", **{key: Drift})
    with pytest.warns(TrainingWarning, match=f"given {key}=tests.tasks.Drift.*Drift-v0 is used"):
        rl_training.load(model.save("model")).evaluate()


def test_a_changed_setting_is_refused_and_the_record_stays_true(small):
    model = small()
    with pytest.raises(ConfigError, match=r"model\.learning_rate"):
        model.learning_rate = 0.5
    model.config.algo_kwargs["learning_rate"] = 0.5
    with pytest.raises(ConfigError, match=r"model\.config\.algo_kwargs"):
        model.learn()
    written = TrainConfig.from_file(model.learn(30).run_dir / "config.yaml")
    assert written.algo_kwargs["learning_rate"] == model.agent.settings.learning_rate == 1e-3


def test_the_settings_of_an_agent_loaded_into_a_model_are_recorded(small):
    small(algo_kwargs={"learning_rate": 0.02}).agent.save("agent")
    model = small()
    first = model.learn(60)
    with pytest.warns(TrainingWarning, match="learning_rate=0.02"):
        model.agent.load("agent")
    second = model.learn(40)
    configs = [TrainConfig.from_file(r.run_dir / "config.yaml") for r in (first, second)]
    assert [config.algo_kwargs["learning_rate"] for config in configs] == [1e-3, 0.02]
    assert [step for step, _ in metric_lines(second.run_dir)] == [20, 40]


def test_lost_lines_of_metrics_are_warned_of(small):
    folder = small().learn(60).run_dir
    os.truncate(folder / "metrics.jsonl", len((folder / "metrics.jsonl").read_bytes()) - 9)
    with pytest.warns(TrainingWarning, match="lost its lines after step 40, .* at step 60"):
        rl_training.load(folder).learn(80)


def test_a_best_checkpoint_that_cannot_be_written_does_not_end_the_run(small, monkeypatch):
    write = state.write_checkpoint

    def refusing(path, *rest):
        if path.stem == "best":
            raise PermissionError(13, "Access is denied")
        return write(path, *rest)

    monkeypatch.setattr(state, "write_checkpoint", refusing)
    with pytest.warns(TrainingWarning, match=r"best.* could not be written \(Access is denied"):
        assert small().learn().metrics["total_steps"] == 120


def test_a_misnamed_hook_is_refused_but_a_callbacks_own_method_is_not(small):
    class Misnamed(Callback):
        def _on_step(self):
            return True

    class Delegating(Misnamed):
        def on_log(self, model, metrics):
            self.called = self._on_step()

    with pytest.raises(InputError, match=r"Misnamed\._on_step would never be called"):
        small().learn(callbacks=Misnamed())
    small().learn(20, callbacks=(callback := Delegating()))
    assert callback.called
