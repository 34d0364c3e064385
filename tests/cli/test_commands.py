import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rl_training
from rl_training import TrainConfig
from rl_training.envs import register_wrapper, wrappers
from tests.helpers import ALGORITHMS, ROOT, metric_lines, python, stored_arrays

CONFIGS = sorted((ROOT / "configs").glob("*/*.yaml"))
QUICK = ["--set", "eval_episodes=1", "--set", "algo_kwargs.learning_starts=50"]
DQN = ["train", "dqn", "CartPole-v1", *QUICK]


@pytest.mark.filterwarnings("ignore:An evaluation episode")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_config_trains_and_evaluates(cli, path):
    brief = ["eval_max_steps=20", "algo_kwargs.buffer_capacity=200", "algo_kwargs.gradient_steps=1"]
    few = ["num_envs=2", "algo_kwargs.learning_starts=94"]  # some networks are large
    few += ["atari.screen_size=36"] * ("NoFrameskip" in path.read_text())
    brief = [f"--set={assignment}" for assignment in (*brief, "total_timesteps=100", *few)]
    outcome = cli("train", "--config", path, *QUICK, *brief, "--output-dir", "out")
    assert outcome.status == 0, outcome.err
    warned = [line for line in outcome.err.splitlines() if line.startswith("warning")]
    assert [line for line in warned if "capped" not in line] == []
    values = outcome.values
    assert list(values) == [
        "run_dir",
        "checkpoint_path",
        "best_checkpoint_path",
        "backend",
        "metrics",
    ]
    assert Path(values["run_dir"]).parent == Path("out").absolute()
    assert f"Backend: {values['backend']} (" in outcome.err
    assert json.loads(values["metrics"])["updates"] > 0
    scored = cli("eval", "--checkpoint", values["run_dir"], "--num-episodes", 2, "--seed", 1)
    expected = rl_training.load(values["best_checkpoint_path"]).evaluate(num_episodes=2, seed=1)
    assert json.loads(scored.values["metrics"]) == expected


def test_config_prints_what_train_would_run(cli):
    printed = cli(
        "config", "C51", "cartpole-v1", "--set", "algo_kwargs.exploration_fraction=0.5"
    ).out
    Path("printed.yaml").write_text(printed)
    config = TrainConfig.from_file("printed.yaml")
    assert config.algo_kwargs["v_max"] == 100
    assert config.algo_kwargs["exploration_steps"] == config.total_timesteps / 2
    assert cli("config", "--config", "printed.yaml").out == printed
    assert "v_max: auto" in cli("config", "c51", "MountainCar-v0").out


@pytest.mark.parametrize("game", ["Pong", "Qbert", "SpaceInvaders"])
def test_a_game_takes_its_cpu_recipe(cli, game):
    outcome = cli("config", "c51", f"{game}NoFrameskip-v4")
    assert f"c51/{game.lower()}_cpu.yaml" in outcome.err
    assert "encoder: small" in outcome.out


def test_set_without_a_value_removes_a_key(cli):
    assert "stop_return: null" in cli("config", "dqn", "CartPole-v1", "--set", "stop_return=").out
    assert "n_step: 1" in cli("config", "c51", "CartPole-v1", "--set", "algo_kwargs.n_step=").out


def test_list(cli):
    listed = cli("list").values
    assert list(listed) == ["auto", *ALGORITHMS]
    assert "Pendulum-v1" in listed["td3"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["c15", "CartPole-v1"], "Did you mean 'c51'"),
        (["dqn", "CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["td3", "CartPole-v1"], "continuous (Box) action space"),
        (["dqn", "Pendulum-v1"], "Choices: ddpg, sac, td3"),
        (["dqn", "nowhere:Env-v0"], "Cannot import"),
        (["dqn"], "ALGO and ENV_ID"),
        (["--config", "absent.yaml"], "absent.yaml"),
        *[
            (["dqn", "CartPole-v1", "--set", assignment], advice)
            for assignment, advice in [
                ("algo_kwargs.gama=0.9", "Did you mean 'gamma'"),
                ("algo_kwargs.gamma=1.5", "at most 1"),
                ("algo_kwargs.tau=0.1", "belongs to DDPG, SAC, TD3"),
                ("algo_kwargs.buffer_capacity=1e13", "GB of memory"),
                ("algo_kwargs.train_frequency=null", "never learn"),
                ("num_env=2", "Did you mean 'num_envs'"),
                ("seed=-1", "at least 0"),
                ("seed", "KEY=VALUE"),
                ("backend=fast", "fused"),
                ("device=cuda:99", "not available"),
                ("env_kwargs.mass=3", "mass"),
                ("wrappers=[RecordVideo]", "not an allowed wrapper"),
                ("wrappers=[TimeLimit]", "max_episode_steps"),
                ("atari.noop_max=3", "no Atari screen"),
                ("atari.noop=3", "Did you mean 'noop_max'"),
                ("algo_kwargs.encoder=nature", "for images"),
                ("algo_kwargs.encoder=natur", "Did you mean 'nature'"),
                ("algo_kwargs.recurrent=rnn", "gru"),
                ("algo_kwargs.burn_in=4", "recurrent is not set"),
                ("algo_kwargs.priority_alpha=0.5", "prioritized is false"),
                ("eval_interval=0", "stop_return"),
            ]
        ],
    ],
)
def test_bad_input_gets_one_message_and_no_folder(cli, arguments, advice):
    outcome = cli("train", *arguments)
    (message,) = [line for line in outcome.err.splitlines() if not line.startswith("Using")]
    assert (outcome.status, outcome.out, os.listdir()) == (2, "", [])
    assert message.startswith("error: ")
    assert advice in message


@pytest.mark.parametrize(
    "assignment",
    [
        "wrappers=[RecordVideo]",
        "wrappers=[TimeLimit]",
        "env_kwargs.mass=3",
        "algo=td3",
        "algo_kwargs.encoder=nature",
    ],
)
def test_config_and_a_study_refuse_what_train_refuses(cli, assignment):
    arguments = ["dqn", "MountainCar-v0", "--set", assignment]
    refusal = cli("train", *arguments)
    assert refusal.status == 2
    assert cli("config", *arguments) == cli("train", *arguments, "--seeds", 0) == refusal
    assert os.listdir() == []


def test_every_unknown_key_is_named_at_once_with_advice_that_fits(cli):
    Path("c.yaml").write_text(
        "algo: td3\nenv_id: Pendulum-v1\nn_envs: 2\nsede: 1\n"
        "algo_kwargs:\n  entropy_decay: 1\n  gama: 1\n"
    )
    lines = cli("config", "--config", "c.yaml").err.splitlines()
    assert [line.partition(" Choices")[0] for line in lines] == [
        "error: c.yaml, line 3: n_envs is not a known key. Here it is 'num_envs'.",
        "c.yaml, line 4: sede is not a known key. Did you mean 'seed'?",
        "c.yaml, line 6: algo_kwargs.entropy_decay is not a known key.",
        "c.yaml, line 7: algo_kwargs.gama is not a known key. Did you mean 'gamma'?",
    ]


def test_run_dir_starts_continues_and_refuses_another_config(cli):
    schedule = ["--set", "algo_kwargs.exploration_fraction=0.5"]
    first = [*DQN, *schedule, "--run-dir", "job", "--total-timesteps"]
    assert cli(*first, 100).values["run_dir"] == str(Path("job").absolute())
    before = stored_arrays("job/checkpoints/latest.safetensors")
    again = cli(*first, 100)
    assert (again.status, "Nothing to do" in again.err) == (0, True)
    other = cli(*first, 100, "--set", "seed=5")
    assert (other.status, "seed is 0, not 5" in other.err) == (2, True)
    assert stored_arrays("job/checkpoints/latest.safetensors") == before
    assert cli(*first, 160).status == 0
    assert cli("resume", "--checkpoint", "job", "--total-timesteps", "2e2").status == 0
    assert [step for step, _ in metric_lines("job")] == [100, 160, 200]
    assert rl_training.load("job").config.algo_kwargs["exploration_steps"] == 50


def test_run_dir_never_overwrites_a_file_of_the_users(cli):
    Path("config.yaml").write_text("mine")
    assert cli(*DQN, "--run-dir", ".").status == 2
    assert os.listdir() == ["config.yaml"]


def test_a_failed_run_exits_with_1_and_prints_go_to_stderr(cli):
    faults = ["--set", "env_kwargs.fault=raise", "--set", "env_kwargs.fault_at=3"]
    outcome = cli("train", "dqn", "Sloppy-v0", *faults)
    assert (outcome.status, outcome.out) == (1, "")
    assert all(text in outcome.err for text in ("debugging", "step 3", "motor", "tasks.py"))


def test_a_module_is_imported_only_when_the_user_names_it(cli, monkeypatch):
    Path("my_envs.py").write_text(
        "import gymnasium, pathlib, tests.tasks\n"
        "pathlib.Path('imported').touch()\n"
        "if 'Mine-v0' not in gymnasium.registry: gymnasium.register('Mine-v0', tests.tasks.Drift)"
    )
    assert (
        cli("train", "dqn", "my_envs:Mine-v0", "--total-timesteps", 9, "--run-dir", "job").status
        == 0
    )
    monkeypatch.delitem(sys.modules, "my_envs")
    Path("imported").unlink()
    for command in (["eval"], ["resume", "--total-timesteps", 12]):
        outcome = cli(*command, "--checkpoint", "job")
        assert (outcome.status, "--import my_envs" in outcome.err) == (2, True)
    assert not Path("imported").exists()
    assert cli("eval", "--checkpoint", "job", "--import", "my_envs").status == 0


def test_a_registered_wrapper_can_be_named(cli, monkeypatch):
    import gymnasium

    monkeypatch.setattr(wrappers, "_WRAPPERS", dict(wrappers._WRAPPERS))
    register_wrapper("Pay", lambda env, pay: gymnasium.wrappers.TransformReward(env, lambda _: pay))
    listed = "wrappers=[{pay: {pay: 2}}, {TimeLimit: {max_episode_steps: 3}}]"
    outcome = cli(*DQN, "--set", listed, "--total-timesteps", 9)
    assert json.loads(outcome.values["metrics"])["eval_return_mean"] == 6


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_sets_the_exit_status(number, status):
    arguments = [
        "train",
        "dqn",
        "MountainCar-v0",
        "--total-timesteps",
        "1e9",
        "--set",
        "eval_interval=50",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "rl_training", *arguments], **pipes) as process:
        next(line for line in process.stderr if line.startswith("step"))
        process.send_signal(number)
        out, err = process.communicate(timeout=120)
    assert (process.returncode, "rl-training resume" in err) == (status, True)
    assert rl_training.load(out.splitlines()[1].removeprefix("checkpoint_path=")).total_steps >= 50


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "rl_training", "--help")
    assert "train" in result.stdout
    assert not any(name in result.stderr for name in ("torch", "numpy", "pydantic"))
