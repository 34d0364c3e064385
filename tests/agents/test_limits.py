"""Limits, on tasks whose best policy within them is known."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rl_training
from rl_training import Auto
from rl_training.errors import ConfigError, InputError, TrainingError, TrainingWarning
from tests.helpers import has_setting, is_continuous, metric_lines, same_run, stored
from tests.tasks import MIXED, Costly

pytestmark = pytest.mark.filterwarnings("ignore:No evaluation kept the limits")


class Offers(gymnasium.Env):
    """Ten offers that are worth from 0 to 1. Taking one costs 1, and above 0.8 it is a risk."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offers = self.np_random.permutation(np.arange(0.05, 1, 0.1)).tolist()
        return np.float32(self.offers[-1:]), {}

    def step(self, action):
        worth = self.offers.pop()
        info = {"taken": action, "risk": action * (worth > 0.8)}
        return np.float32(self.offers[-1:] or [0]), action * worth, False, not self.offers, info


class Throttles(gymnasium.Env):
    """Ten steps. Each of two throttles earns its opening, and wears by its square."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.time, self.worn = 0, 0.0
        return np.float32([0]), {}

    def step(self, action):
        self.time, self.worn = self.time + 1, self.worn + 1e3 * action[1] ** 2
        info = {"first": action[0] ** 2, "second": self.worn}
        return np.float32([0]), action.sum(), False, self.time == 10, info


def best_scores(env, steps, **fields):
    result = Auto(env=env, total_timesteps=steps, eval_interval=steps // 10, **fields).learn()
    return rl_training.load(result.run_dir, env=env).evaluate(seed=0)


@pytest.mark.parametrize(
    ("limits", "best"), [({"taken": 4.5}, 3.2), ({"risk": 0}, 3.2), ({"taken": 99}, 5.0)]
)
def test_discrete_actions_get_the_best_return_within_a_limit(limits, best):
    scores = best_scores(Offers, 15_000, limits=limits)
    assert all(scores[f"eval_{name}"] <= bound for name, bound in limits.items())
    assert best - 0.21 <= scores["eval_return_mean"] <= best + 1e-6


def test_continuous_actions_keep_a_mean_and_a_last_value_at_once():
    """The best openings are 0.5 and 0.3."""
    keys = {"info_keys": {"first": "mean", "second": "last"}}
    scores = best_scores(Throttles, 15_000, limits={"first": 0.25, "second": 900}, **keys)
    assert 0.2 < scores["eval_first"] <= 0.25
    assert 700 < scores["eval_second"] <= 900


def test_the_learner_gets_rewards_less_priced_costs(small):
    for keys in ({"n_step": 2}, {"n_step": 2, "recurrent": "gru", "burn_in": 0}):
        keys |= {"normalize_reward": False, "info_fields": ["cost"]}
        model = small("dqn", keys, env=Costly, limits={"cost": 1}, backend="torch")
        learner, seen = model.agent.executor.learner, []
        learner.learn = lambda batch, seen=seen: seen.append(batch) or batch.rewards
        model.learn(30)
        (price,), batch = model.agent.replay.prices, seen[-1]
        assert list(batch.info) == ["cost"]
        assert price > 0
        # Costly's reward is twice its cost.
        np.testing.assert_allclose(batch.rewards, (2 - price) * batch.info["cost"], rtol=1e-4)


def test_every_algorithm_resumes_bit_for_bit_with_limits(small, algo):
    actions, limits = spaces.Discrete(3), {"cost": 6.3}
    fields = {"limits": limits, "num_envs": 2, "total_timesteps": 200}
    if is_continuous(algo):
        actions, limits["action_travel"], fields["max_action_change"] = MIXED, 9, 20
    keys = {"history": 3} | ({"action_repeat": 2} if has_setting(algo, "double") else {})

    def env():
        return Costly(actions)

    whole, model = (
        small(algo, keys, env=env, **fields).learn(),
        small(algo, keys, env=env, **fields),
    )
    for step in (40, 120):
        model = rl_training.load(model.learn(step).run_dir, env=env)
    assert same_run(model.learn().run_dir, whole.run_dir)
    assert len({metrics["price_cost"] for _, metrics in metric_lines(whole.run_dir)}) > 5


def test_a_third_of_the_episodes_are_greedy_after_the_warm_up(small):
    keys = {"epsilon_end": 1.0, "learning_rate": 1e-12, "n_step": 1, "buffer_capacity": 400}
    model = small("dqn", keys, env=Offers, limits={"taken": 9}, total_timesteps=320)
    model.learn()
    replay = stored(model.agent)
    is_greedy = (model.predict(replay["obs"]) == replay["actions"]).reshape(-1, 10).all(1)
    assert np.flatnonzero(is_greedy).tolist() == list(range(4, 32, 3))


def test_an_episode_without_end_tunes_the_price_in_pieces(small):
    def env():
        return Costly(length=None)

    keys = {"eval_interval": 0, "log_interval": 1_000, "total_timesteps": 9_000}
    with pytest.warns(TrainingWarning, match="not known whether the policy keeps"):
        folder = small("dqn", {"train_frequency": 99}, env=env, limits={"cost": 1}, **keys).learn()
    prices = [metrics["price_cost"] for _, metrics in metric_lines(folder.run_dir)]
    assert prices[-1] / prices[-3] == pytest.approx(np.exp(0.3), rel=0.05)


def test_the_best_checkpoint_is_the_best_that_keeps_the_limits(small):
    costs = iter([3, 9, 5, 4])

    class Scripted(Costly):
        def step(self, action):
            cost = next(costs)
            return self.observation_space.sample(), cost, True, False, {"cost": cost}

    keys = {"eval_episodes": 1, "eval_interval": 30, "stop_return": 8}
    result = small(env=Costly, eval_env=Scripted, limits={"cost": 5}, **keys).learn()
    assert (result.metrics["total_steps"], result.metrics["best_eval_return"]) == (120, 5)
    assert rl_training.load(result.best_checkpoint_path).total_steps == 90


def test_a_run_that_never_keeps_its_limits_says_so_and_so_does_export(small, cli):
    with pytest.warns(TrainingWarning, match="No evaluation kept.*cost is .* limit of -1"):
        result = small(env=Costly, limits={"cost": -1}).learn()
    assert result.best_checkpoint_path is None
    assert result.metrics["episodes_over_cost"] == result.metrics["episodes"] > 0
    outcome = cli("export", "--checkpoint", result.run_dir, "--output", "policy.c")
    assert "does not keep its limits: cost is" in outcome.err
    with open("policy.h") as header:
        assert "does not keep its limits" in header.read()
    untested = small(env=Costly, limits={"cost": 9}).save("untested")
    assert "not known" in cli("export", "--checkpoint", untested, "--output", "policy.c").err


def test_a_key_that_info_lacks_is_refused_at_the_first_step(small):
    with pytest.raises(TrainingError, match=r"step 1: .*limits has 'cots'.*\['cost'\]"):
        small(env=Costly, limits={"cots": 1}).learn()

    def silent():
        (env := Costly()).step = lambda action: (np.zeros(1), 0.0, True, False, {})
        return env

    with pytest.raises(InputError, match="evaluation environment's info never gives"):
        small(env=Costly, eval_env=silent, limits={"cost": 1}).evaluate()


@pytest.mark.parametrize("limits", [25, ["cost"], {"cost": "low"}, {"cost": np.nan}, {"return": 1}])
def test_bad_limits_are_refused(small, limits):
    with pytest.raises(ConfigError, match="limits"):
        small(limits=limits)


def test_logs_need_the_costs_and_an_environment_to_tune_in(small):
    ends = {"terminated": np.ones(4), "truncated": np.zeros(4)}
    steps = {"obs": np.zeros((4, 1)), "actions": np.zeros(4), "rewards": np.arange(4)}
    np.savez("logs.npz", **steps, next_obs=np.zeros((4, 1)), cost=np.ones(4), **ends)
    model = small(env=Costly, dataset="logs.npz", limits={"cost": 1})
    assert model.agent.replay.fields.info[:4].tolist() == [[1]] * 4
    with pytest.raises(ConfigError, match=r"limits or .* has 'heat'"):
        small(env=Costly, dataset="logs.npz", limits={"heat": 1})
    with pytest.raises(ConfigError, match="limits needs steps in an environment"):
        Auto(dataset="logs.npz", limits={"cost": 1})
