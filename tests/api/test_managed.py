import json
import pkgutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rl_training
from rl_training import DQN, TD3, Callback, NStepDQN, TrainConfig
from rl_training.errors import CheckpointError, InputError, TrainingWarning
from tests.helpers import ALGORITHMS, metric_lines, parameters, python, stored, stored_arrays
from tests.tasks import Drift


@pytest.mark.parametrize("package", ["", ".agents", ".algorithms", ".data", ".networks"])
def test_every_export_exists(package):
    module = pkgutil.resolve_name("rl_training" + package)
    assert all(callable(getattr(module, name)) for name in module.__all__)


def test_the_top_level_exports_the_api_and_the_agents():
    assert set(rl_training.agents.__all__) < set(rl_training.__all__)
    exported = [getattr(rl_training, name) for name in rl_training.__all__]
    assert sorted(kind.algo_name for kind in exported if getattr(kind, "algo_name", "")) == [
        "auto",
        *ALGORITHMS,
    ]


def test_load_alone_finds_the_class_of_a_run(small):
    path = small("c51").save("model").absolute()
    script = f"from rl_training import load; print(type(load({str(path)!r})).__name__)"
    assert python("-c", script).stdout == "C51\n"


def test_configs_and_the_registry_do_not_import_torch():
    script = (
        "import sys, rl_training.cli, rl_training.run.spec; from rl_training import TrainConfig;"
        "print('torch' in sys.modules, 'llvmlite' in sys.modules)"
    )
    assert python("-c", script).stdout == "False False\n"


def test_the_n_step_trainer_leaves_checkpoints_and_metrics():
    config = TrainConfig(algo="n_step_dqn", env_id="CartPole-v1", total_timesteps=1500, num_envs=4)
    model = NStepDQN(config, eval_interval=600, log_interval=500)
    result = model.learn()

    assert 1500 - 4 * 2 <= len(model.agent.replay) < 1500  # the rest wait in their windows
    assert set(np.round(stored(model.agent)["discounts"], 5)) == set(
        np.float32([0.99, 0.9801, 0.9703])
    )
    files = {str(p.relative_to(result.run_dir)) for p in result.run_dir.rglob("[!.]*.*")}
    checkpoints = {f"checkpoints/{name}.safetensors" for name in ("latest", "previous", "best")}
    assert files == {"config.yaml", "metadata.json", "metrics.jsonl", "episode.json", *checkpoints}
    assert (
        TrainConfig.from_file(result.run_dir / "config.yaml").model_dump()
        == model.config.model_dump()
    )
    assert (
        json.loads((result.run_dir / "metadata.json").read_text())["backend"] == model.agent.backend
    )

    lines = metric_lines(result.run_dir)
    scores = {step: m["eval_return_mean"] for step, m in lines if "eval_return_mean" in m}
    assert [step for step, _ in lines] == [500, 600, 1000, 1200, 1500]
    assert list(scores) == [600, 1200, 1500]
    assert (result.metrics["total_steps"], result.metrics["updates"]) == (1500, 501)
    best = rl_training.load(result.best_checkpoint_path)
    assert type(best) is NStepDQN
    assert best.evaluate()["eval_return_mean"] == max(scores.values()) == scores[best.total_steps]
    assert not any("replay" in name for name in stored_arrays(result.best_checkpoint_path))


def test_the_same_seed_gives_the_same_run(small, algo, backend):
    results = [small(algo, backend=backend, num_envs=3, seed=seed).learn() for seed in (1, 1, 2)]
    first, again, other = (stored_arrays(result.checkpoint_path) for result in results)
    assert first == again != other
    assert metric_lines(results[0].run_dir) == metric_lines(results[1].run_dir)
    assert len({result.run_dir for result in results}) == 3


def test_evaluating_and_predicting_never_disturb_training(small, algo):
    class Meddler(Callback):
        def on_episode_end(self, model, metrics):
            model.evaluate(num_episodes=1, seed=3)
            model.predict(np.zeros(3), deterministic=False)

    quiet, busy = small(algo, eval_interval=0), small(algo, eval_interval=7)
    assert quiet.learn().best_checkpoint_path is None
    busy.learn(callbacks=[Meddler()])
    assert parameters(quiet) == parameters(busy)


@pytest.mark.parametrize(("eval_interval", "made"), [(0, 2), (40, 3)])
def test_evaluation_has_its_own_environment_and_seeds(small, eval_interval, made):
    envs = []
    small(
        env=lambda: envs.append(Drift()) or envs[-1], num_envs=2, eval_interval=eval_interval
    ).learn()
    assert len(envs) == made
    assert len({seed for env in envs for seed in env.seeds}) == sum(len(set(e.seeds)) for e in envs)


def test_eval_env_is_used_for_evaluation(small):
    model = small(
        env=Drift, eval_env=lambda: gym.wrappers.TransformReward(Drift(limit=1), lambda r: 7)
    )
    assert model.evaluate(num_episodes=3) == {
        "eval_return_mean": 7,
        "eval_return_std": 0,
        "eval_episodes": 3,
    }


def test_two_calls_of_learn_are_one_longer_call(small, algo):
    once, twice = small(algo, num_envs=7), small(algo, num_envs=7)
    result = once.learn()
    twice.learn(80)
    assert metric_lines(twice.learn().run_dir) == metric_lines(result.run_dir)
    assert parameters(once) == parameters(twice)
    with pytest.warns(TrainingWarning, match="Nothing to do"):
        assert twice.learn(100).metrics["total_steps"] == 120


def test_stop_return_ends_the_run_until_the_total_is_raised(small):
    model = small(stop_return=-100)
    assert model.learn().metrics["total_steps"] == 40
    with pytest.warns(TrainingWarning, match="stop_return"):
        model.learn()
    assert model.learn(200).metrics["total_steps"] == 80


def test_callbacks_see_every_event_and_can_stop(small):
    events = []

    class Recorder(Callback):
        def __getattribute__(self, name):
            if not name.startswith("on_"):
                return super().__getattribute__(name)
            return lambda model, metrics: events.append((name, model.total_steps, metrics))

    class Stopper(Callback):
        def on_eval(self, model, metrics):
            model.stop()

    model = small()
    result = model.learn(callbacks=[Recorder(), Stopper()])
    episodes = [metrics for name, _, metrics in events if name == "on_episode_end"]
    assert [event[:2] for event in events if event[0] != "on_episode_end"] == [
        *[("on_start", 0), ("on_log", 20), ("on_eval", 40), ("on_log", 40), ("on_end", 40)]
    ]
    assert len(episodes) == result.metrics["episodes"] > 0
    assert sum(e["episode_length"] for e in episodes) == episodes[-1]["total_steps"]


def test_managed_runs_act_uniformly_until_learning_starts(small):
    model = small(
        "td3",
        {"learning_starts": 2000, "buffer_capacity": 2000},
        total_timesteps=2000,
        eval_interval=0,
    )
    model.learn()
    assert stored(model.agent)["actions"].std() == pytest.approx(3**-0.5, rel=0.05)


def test_predictions_fit_the_environment(small, algo):
    model = rl_training.load(small(algo).save("model"))
    space = gym.make("Drift-v0", **model.config.env_kwargs).action_space
    batch = model.predict(np.zeros((5, 3)))
    assert space.contains(model.predict([0, 0, 0]))
    assert batch.shape == (5, *space.shape)


def test_c51s_values_are_the_means_of_its_distributions(small):
    model = small("c51", {"v_min": -10, "v_max": 10})
    support, probabilities = model.return_distribution([0, 1, 2])
    assert (support[0], support[-1], probabilities.shape) == (-10, 10, (2, 51))
    np.testing.assert_allclose(probabilities @ support, model.q_values([0, 1, 2]), atol=1e-5)


def test_saving_and_loading_again_and_again_changes_nothing(small, algo):
    model = small(algo, wrappers=[{"ClipReward": {"max_reward": 1}}], threads=2)
    config, first = model.config.model_dump(), stored_arrays(model.learn().checkpoint_path)
    for _ in range(3):
        model = rl_training.load(model.save("again"))
    assert (model.config.model_dump(), stored_arrays("again")) == (config, first)


SHARED = Drift()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: DQN(), "env_id is required"),
        (lambda: DQN("CartPole-v1"), "env_id='CartPole-v1'"),
        (lambda: DQN(TrainConfig(algo="c51", env_id="CartPole-v1")), "Use C51"),
        (lambda: DQN(env=Drift()), "function that returns"),
        (lambda: DQN(env=Drift, env_kwargs={"limit": 1}), "ignored"),
        (lambda: DQN(env=lambda: SHARED).learn(), "same environment twice"),
        (
            lambda: DQN(env=Drift, eval_env=lambda: gym.make("CartPole-v1")).learn(),
            "evaluation env",
        ),
        (lambda: TD3(env=lambda: gym.wrappers.ClipAction(Drift(True))), "finite"),
        (lambda: DQN(env=Drift).learn(0), "at least 1"),
        (lambda: DQN(env=Drift).learn(callbacks=[Callback]), "instances"),
        (lambda: DQN(env=Drift).return_distribution([0, 0, 0]), "c51"),
        (lambda: rl_training.load(DQN(env=Drift).save("model")).learn(), "env=make_env"),
    ],
)
def test_bad_input_is_named_and_makes_no_folder(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
    assert not Path("runs").exists()


def test_a_class_refuses_another_algorithms_checkpoint(small):
    with pytest.raises(CheckpointError, match="holds a c51 run"):
        DQN.load(small("c51").save("model"))
