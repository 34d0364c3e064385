import dataclasses

import pytest

import rl_training
from rl_training import TrainConfig
from rl_training.algorithms import DQNLearner, HiddenLayers, registry
from rl_training.errors import CheckpointError, InputError, TrainingWarning
from rl_training.experiment.registry import (
    AlgorithmSpec,
    get_algorithm_spec,
    list_algorithms,
    register_algorithm,
)
from tests.helpers import parameters


def test_n_step_dqn_runs_through_dqns_functions():
    spec, dqn = get_algorithm_spec("n_step_dqn"), get_algorithm_spec("dqn")
    assert (spec.evaluate_fn, spec.predict_fn) == (dqn.evaluate_fn, dqn.predict_fn)
    result = spec.train_fn(TrainConfig(algo=spec.name, env_id="CartPole-v1", total_timesteps=50))
    assert spec.evaluate_fn(result.checkpoint_path, 3)["eval_episodes"] == 3
    assert spec.predict_fn(result.run_dir, [0, 0, 0, 0]) in (0, 1)


def test_a_derived_algorithm_uses_its_loss_compiled(small):
    register_algorithm(get_algorithm_spec("dqn").derive("frozen", loss_fn=lambda q, *rest: 0 * q))
    model = small("frozen")
    before, result = parameters(model), model.learn()
    assert "frozen" in list_algorithms()
    assert (model.agent.backend, result.metrics["updates"]) == ("fused", 51)
    assert parameters(rl_training.load(result.run_dir)) == before
    del registry._SPECS["frozen"]
    with pytest.raises(CheckpointError, match="--import"):
        rl_training.load(result.run_dir)


@pytest.mark.parametrize("name", ["dqn", "iqn", "td7", "auto", "mine"])
def test_a_name_is_registered_once(name):
    register_algorithm(get_algorithm_spec("sac").derive("mine"))
    with pytest.raises(InputError, match="already"):
        register_algorithm(get_algorithm_spec("c51").derive(name))


def test_settings_need_a_group_for_their_actions():
    with pytest.raises(InputError, match="DiscreteExploration"):
        register_algorithm(AlgorithmSpec("mine", HiddenLayers, DQNLearner))


@pytest.mark.parametrize(
    ("name", "learner", "keys"),
    [("iqn", "QRDQNLearner", {}), ("iqn", "IQNLearner", {"risk": 1}), ("auto", "DQNLearner", {})],
)
def test_a_stored_algorithm_of_the_users_is_not_taken_for_a_built_in_one(name, learner, keys):
    assert registry.spec_of_stored("iqn", "IQNLearner", {"kappa": 1}).name == "iqn"
    with pytest.raises(InputError, match=f"'{name}' is not the built-in"):
        registry.spec_of_stored(name, learner, keys)


def test_a_stored_algorithm_with_a_built_in_name_goes_on_under_a_new_one(small, monkeypatch):
    mine = get_algorithm_spec("dqn").derive("iqn", loss_fn=lambda q, *rest: 0 * q)
    with monkeypatch.context() as earlier_release:
        earlier_release.setitem(registry.built_in(), "iqn", mine)
        model = small("iqn", backend="torch")
        folder = model.learn().run_dir
    with pytest.raises(CheckpointError, match="register it under another name"):
        rl_training.load(folder)
    register_algorithm(mine.derive("my_iqn"))
    with pytest.warns(TrainingWarning, match="opens as 'my_iqn'"):
        loaded = rl_training.load(folder)
    loaded.learn(model.total_steps + 10)
    assert loaded.agent.spec.name == "my_iqn"
    assert parameters(loaded) == parameters(model)  # its own loss moves nothing


def test_the_command_line_calls_a_specs_own_functions(cli):
    def train(config):
        return registry.train(config.replace(total_timesteps=7))

    spec = get_algorithm_spec("dqn").derive("brief")
    register_algorithm(
        dataclasses.replace(spec, train_fn=train, evaluate_fn=lambda path, n: {"n": n})
    )
    trained = cli("train", "brief", "CartPole-v1").values
    assert rl_training.load(trained["run_dir"]).total_steps == 7
    assert (
        cli("eval", "--checkpoint", trained["run_dir"], "--num-episodes", 4).out
        == 'metrics={"n": 4}\n'
    )
