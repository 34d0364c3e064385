"""Groups of settings, and the refusal of inherited keys that a learner cannot read."""

import functools
import sys

import pytest
import torch

import rl_training
from rl_training import ManagedAlgorithm, TrainConfig
from rl_training.algorithms import (
    DiscreteExploration,
    DQNLearner,
    DQNSettings,
    HardTargets,
    HiddenLayers,
    Learner,
    SACSettings,
    dqn_loss,
    registry,
)
from rl_training.algorithms.unread_keys import _ANY_KEY, _reachable_words, unread_keys
from rl_training.errors import ConfigError
from rl_training.experiment.registry import AlgorithmSpec


class Listed(DiscreteExploration, HardTargets, HiddenLayers):
    pass


class Plain(Learner):
    stat_names = ("loss",)
    default_loss = dqn_loss

    def build(self, obs, action_size):
        self.q = self.trainable("q", torch.nn.Linear(obs.features, self.settings.hidden_sizes[0]))

    def outputs(self, obs, noise, memory):
        return self.q.online(obs), None

    def learn(self, batch):
        return batch.rewards


def test_a_key_of_a_group_that_is_not_listed_is_refused():
    assert Listed(hidden_sizes=8, gamma=0.5, target_update_interval=3).hidden_sizes == (8,)
    with pytest.raises(ConfigError, match=r"algo_kwargs\.dueling .* belongs to C51, DQN"):
        Listed(dueling=True)


def test_an_algorithms_own_key_is_recognised_at_the_top_level():
    with pytest.raises(ConfigError, match="belongs under algo_kwargs"):
        TrainConfig(algo="iql", expectile=0.9)


def test_the_target_interval_comes_from_the_group():
    assert Plain(Listed(target_update_interval=7), 2, 2).target_interval == 7
    assert Plain(SACSettings(), 2, 2).target_interval == 0


@pytest.mark.parametrize(
    ("given", "shapes"),
    [("cost", {"cost": ()}), (["a", "b"], {"a": (), "b": ()}), ({"a": "3"}, {"a": (3,)})],
)
def test_info_fields(given, shapes):
    assert Listed(**Listed(info_fields=given).active()).info_shapes() == shapes
    assert "info_fields" not in Listed().active()


@pytest.mark.parametrize(
    "given", [3, [1], [""], ["a", "a"], {"a": 0}, {"a": 1.5}, {"a": 70_000}, [*map(str, range(65))]]
)
def test_bad_info_fields(given):
    with pytest.raises(ConfigError, match=r"algo_kwargs\.info_fields"):
        Listed(info_fields=given)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (DQNSettings, "dueling", True),
        (DQNSettings, "munchausen", True),
        (DQNSettings, "conservative", 1),
        (DQNSettings, "residual", True),
        (SACSettings, "tau", 0.1),
        (SACSettings, "critic_hidden_sizes", [4]),
    ],
)
def test_an_inherited_key_that_the_learner_never_reads_is_refused(kind, key, value):
    spec = AlgorithmSpec("plain", kind, Plain)
    spec.checked_settings(kind(hidden_sizes=[2], gamma=0.5, prioritized=True).active())
    with pytest.raises(ConfigError, match=f"algo_kwargs.{key} would be ignored"):
        spec.checked_settings({key: value})


def test_a_loss_that_has_no_huber_form_refuses_it():
    with pytest.raises(ConfigError, match=r"algo_kwargs\.loss would be ignored"):
        Plain(DQNSettings(loss="huber"), 2, 2)


def rate_of(settings):
    return settings.tau


class Helper:
    @functools.cached_property
    def rate(self):
        return self.settings.tau


class WithProperty(SACSettings):
    @property
    def rate(self):
        return self.tau


class Redeclared(SACSettings):
    tau: float = 0.005


def imports_late(self):
    import a_module_that_is_not_loaded_yet

    return a_module_that_is_not_loaded_yet.rate(self.settings)


THIS_MODULE, KEY, HELPERS = sys.modules[__name__], "tau", {"rate": functools.partial(rate_of)}
READERS = {
    "late": lambda self: self.updates > 1e6 and self.settings.tau,
    "function": lambda self: rate_of(self.settings),
    "module": lambda self: THIS_MODULE.rate_of(self.settings),
    "container": lambda self: HELPERS["rate"](self.settings),
    "class": lambda self: Helper().rate,
    "default": lambda self, read=rate_of: read(self.settings),
    "decorated": torch.no_grad()(lambda self: self.settings.tau),
    "getattr": lambda self: getattr(self.settings, KEY),
    "dump": lambda self: self.settings.model_dump()[KEY],
    "iteration": lambda self: [value for key, value in self.settings if key == KEY],
    "import": imports_late,
}


@pytest.mark.parametrize("way", READERS)
def test_a_key_that_the_learner_can_read_is_accepted(way):
    learner = type("Reading", (Plain,), {"read": READERS[way]})
    assert unread_keys(SACSettings(tau=0.1), learner) == []


@pytest.mark.parametrize("kind", [WithProperty, Redeclared])
def test_a_key_that_the_users_settings_take_up_is_accepted(kind):
    assert unread_keys(kind(tau=0.1, residual=True), Plain) == ["residual"]


def test_a_subclass_reads_what_its_parent_reads():
    keys = {"dueling": True, "munchausen": True, "conservative": 1, "layer_norm": True}
    assert unread_keys(DQNSettings(**keys), type("Child", (DQNLearner,), {})) == []


def test_a_built_in_learner_reads_every_key_that_it_lists(algo):
    spec = registry.get_algorithm_spec(algo)
    all_changed = spec.settings.model_construct(**dict.fromkeys(spec.settings.model_fields, ...))
    assert unread_keys(all_changed, spec.learner_class()) == []
    assert "layer_norm" in unread_keys(all_changed, Plain)
    assert _ANY_KEY not in _reachable_words(spec.settings, spec.learner_class())


def test_a_new_run_refuses_an_unread_key_but_a_stored_one_goes_on(monkeypatch):
    fields = {"algo": "mine", "env_id": "CartPole-v1"}
    fields["algo_kwargs"] = {"hidden_sizes": [2], "dueling": True}
    registry.register_algorithm(AlgorithmSpec("mine", DQNSettings, Plain))
    with pytest.raises(ConfigError, match="dueling would be ignored"):
        ManagedAlgorithm(**fields)
    with monkeypatch.context() as release_without_the_check:
        release_without_the_check.setattr(registry, "unread_keys", lambda *code: [])
        folder = ManagedAlgorithm(**fields).learn(5).run_dir
    assert rl_training.load(folder).learn(9).run_dir == folder
