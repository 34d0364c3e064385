"""Managed runs on vector environments."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rl_training
from rl_training import DQN, Callback
from rl_training.envs import vector
from rl_training.errors import ConfigError, InputError, TrainingError, TrainingWarning
from rl_training.storage.file import read_checkpoint
from tests.helpers import stored
from tests.run.test_resume import At, assert_same_run
from tests.storage.keep_defaults import Undeclared
from tests.tasks import Drift, Ring, Sampler, Unseeded

MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)


def several(make, mode=AutoresetMode.NEXT_STEP, copies=3):
    return lambda: SyncVectorEnv([make] * copies, autoreset_mode=mode)


class Episodes(Callback):
    def __init__(self):
        self.seen = []

    def on_episode_end(self, model, metrics):
        assert metrics["total_steps"] == model.total_steps
        self.seen.append(metrics)


@MODES
@pytest.mark.parametrize("limit", [None, 2])
def test_every_mode_stores_the_true_last_observation_and_no_reset(small, mode, limit):
    env, episodes = several(lambda: Ring(limit=limit), mode), Episodes()
    model = small(env=env, total_timesteps=100, algo_kwargs={"n_step": 1, "buffer_capacity": 200})
    result = model.learn(callbacks=episodes)
    replay = stored(model.agent)
    states = replay["obs"].argmax(1)
    assert (model.config.num_envs, model.total_steps, len(states)) == (3, 100, 100)
    assert (replay["next_obs"].argmax(1) == (states + 1) % 4).all()
    assert (replay["rewards"] == np.take(Ring.REWARDS, states)).all()
    assert (replay["dones"] == ((states == 3) & (limit is None))).all()
    assert result.metrics["episodes"] == len(episodes.seen)
    returns = {1.5, 2, 2.5} if limit is None else {0.5, -0.5, 2, 3}
    assert {episode["episode_return"] for episode in episodes.seen} == returns
    assert 100 - 3 * 3 <= sum(episode["episode_length"] for episode in episodes.seen) <= 100


@MODES
@pytest.mark.parametrize("algo", ["dqn", "td3"])
def test_a_run_stopped_in_mid_round_and_across_new_seeds_is_the_same_run(
    small, monkeypatch, mode, algo
):
    monkeypatch.setattr(vector, "FEWEST_STEPS", 30)
    monkeypatch.setattr(vector, "FEWEST_EPISODES", 1)
    env = several(lambda: Drift(algo == "td3"), mode)
    expected, model = (small(algo, env=env, log_interval=1) for _ in "ab")
    for step in (1, 3, 38, 40, 77, 119):
        model = rl_training.load(model.learn(callbacks=[At(step)]).run_dir, env=env)
        assert model.total_steps == step
    assert_same_run(result := model.learn(), expected.learn())
    assert (
        read_checkpoint(result.checkpoint_path).tree["run"]["collector"]["episodes"]["rounds"] <= 13
    )


@MODES
def test_masks_and_dicts(small, mode):
    for make in (
        lambda: Sampler(spaces.Discrete(5), masked="info"),
        lambda: Sampler(
            spaces.Dict(x=spaces.Discrete(2), action_mask=spaces.MultiBinary(3)), masked="obs"
        ),
    ):
        model = small(env=several(make, mode))  # the task refuses a forbidden action
        assert model.learn().metrics["total_steps"] == 120
        assert model.agent.replay.masked


def test_evaluation_plays_the_episodes_that_a_single_environment_does(small):
    model = small(env=several(Drift))
    single = rl_training.load(model.learn().checkpoint_path, env=Drift)
    for episodes in (2, 7):
        assert model.evaluate(num_episodes=episodes) == single.evaluate(num_episodes=episodes)
    with pytest.raises(InputError, match="single environment, but the run has vectorized: true"):
        single.learn(200)


def test_an_ids_own_vector_environment_resumes_from_the_command_line(cli):
    keys = ["vectorized=true", "num_envs=16", "algo_kwargs.train_frequency=16", "eval_interval=500"]
    train = ["train", "dqn", "CartPole-v1", *(f"--set={key}" for key in keys), "--total-timesteps"]
    model = DQN.load(cli(*train, 1500).values["run_dir"])
    whole = model.learn(2500)
    assert model.config.vectorized
    folder = cli(*train, 1500).values["run_dir"]
    for total in (2000, 2500):
        outcome = cli("resume", "--checkpoint", folder, "--total-timesteps", total)
        assert (outcome.status, "warning" in outcome.err) == (0, False)
    assert_same_run(DQN.load(folder).learn(3000), DQN.load(whole.run_dir).learn(3000))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_trains_evaluates_alike_and_resumes(small):
    envpool = pytest.importorskip("envpool")
    env = functools.partial(envpool.make_gymnasium, "CartPole-v1", num_envs=5, seed=3)
    whole, parted = small(env=env), small(env=env)
    resumed = rl_training.load(parted.learn(callbacks=[At(60)]).run_dir, env=env)
    assert_same_run(resumed.learn(), whole.learn())
    replay = stored(whole.agent)
    assert (np.abs(replay["next_obs"][replay["dones"] == 1, 2]) > 0.2).all()  # the pole fell
    assert whole.evaluate() == whole.evaluate()
    with pytest.raises(InputError, match=r"envpool\.make"):
        whole.evaluate(seed=1)


def test_one_that_cannot_be_replayed_is_truncated_with_one_warning(small):
    first = small(env=several(Unseeded), algo_kwargs={"buffer_capacity": 200})
    resumed = rl_training.load(first.learn(50).run_dir, env=several(Unseeded))
    with pytest.warns(TrainingWarning, match="could not be replayed") as caught:
        resumed.learn(51)
    assert len(caught) == 1
    assert len(resumed.agent.replay) >= 50
    assert stored(resumed.agent)["dones"][:50].sum() == stored(first.agent)["dones"].sum()


@pytest.mark.parametrize(("fault", "cause"), [("nan_obs", "NaN"), ("raise", "motor")])
def test_a_fault_stops_the_run_and_loses_nothing(small, fault, cause):
    expected = small(env=several(Drift)).learn()
    made = iter([several(lambda: Drift(fault=fault, fault_at=20))(), several(Drift)()])
    model = small(env=lambda: next(made), eval_env=several(Drift))
    with pytest.raises(TrainingError, match=cause):
        model.learn()
    assert_same_run(model.learn(), expected)


def test_wrappers_take_their_vector_form(small):
    model = small(
        env=several(Ring), wrappers=[{"ClipReward": {"max_reward": 0.5}}], algo_kwargs={"n_step": 1}
    )
    model.learn()
    assert stored(model.agent)["rewards"].max() == 0.5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"env_id": "Pendulum-v1", "vectorized": True}, "is not registered"),
        (
            {"env_id": "CartPole-v1", "vectorized": True, "subprocess_envs": True},
            "would be ignored",
        ),
        ({"env": several(Drift), "num_envs": 2}, "vector environment of 3"),
        ({"env": Drift, "vectorized": True}, "single environment"),
        ({"env": several(Drift), "wrappers": [{"TimeLimit": {"max_episode_steps": 3}}]}, "single"),
    ],
)
def test_what_cannot_take_effect_is_refused(small, fields, cause):
    with pytest.raises((ConfigError, InputError), match=cause):
        small(**fields)


def test_256_native_cartpoles_are_learned():
    settings = {"batch_size": 256, "train_frequency": 256, "exploration_steps": 100_000}
    keys = {"vectorized": True, "num_envs": 256, "eval_interval": 50_000, "stop_return": 475}
    model = DQN(env_id="CartPole-v1", total_timesteps=3_000_000, algo_kwargs=settings, **keys)
    assert model.learn().metrics["best_eval_return"] >= 475


def test_an_autoreset_mode_is_never_guessed(small):
    with pytest.raises(InputError, match=r"Undeclared does not say when it resets.*autoreset_mode"):
        small(env=Undeclared)
