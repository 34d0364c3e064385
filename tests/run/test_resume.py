import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import rl_training
from rl_training import Callback
from rl_training.agents import saving
from rl_training.envs import episode
from rl_training.errors import CheckpointError, InputError, TrainingWarning
from rl_training.run import loop
from rl_training.storage.file import read_checkpoint, write_checkpoint
from rl_training.storage.tree import StoredArray, read
from tests.helpers import metric_lines, parameters, stored, stored_arrays
from tests.tasks import Drift, Unseeded, Wearing


class At(Callback):
    """Calls `action(model)` at the first line of metrics from `step` on."""

    def __init__(self, step, action=lambda model: model.stop()):
        self.step, self.action = step, action

    def on_log(self, model, metrics):
        if model.total_steps == self.step:
            self.action(model)


def assert_same_run(result, expected):
    for path in ("checkpoint_path", "best_checkpoint_path"):
        assert stored_arrays(getattr(result, path)) == stored_arrays(getattr(expected, path))
    assert metric_lines(result.run_dir) == metric_lines(expected.run_dir)


def flip_a_bit_in(path, name):
    offset = next(a.offset for a in read_checkpoint(path).arrays if name in a.name)
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_run_stopped_again_and_again_is_the_same_run(small, algo, backend, num_envs):
    fields = {"backend": backend, "num_envs": num_envs, "log_interval": 1}
    expected, model = small(algo, **fields).learn(), small(algo, **fields)
    for step in (1, 13, 20, 41, 77, 80, 119):
        model = rl_training.load(model.learn(callbacks=[At(step)]).run_dir)
        assert model.total_steps == step
    assert_same_run(model.learn(), expected)


def test_embeddings_come_back(small, backend):
    whole, parted = (small("td3", {"embedding_size": 5}, backend=backend) for _ in "ab")
    assert_same_run(
        rl_training.load(parted.learn(callbacks=[At(60)]).run_dir).learn(), whole.learn()
    )


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "HalfCheetah-v5"])
def test_real_environments_come_back_in_mid_episode(small, env_id):
    algo = "td3" if env_id in ("Pendulum-v1", "HalfCheetah-v5") else "dqn"
    whole, parted = (small(algo, env_id=env_id, eval_interval=0) for _ in "ab")
    whole.learn()
    resumed = rl_training.load(parted.learn(53).checkpoint_path)
    resumed.learn()
    assert parameters(resumed) == parameters(whole)


def test_raising_the_total_keeps_the_schedule():
    settings = {"exploration_fraction": 1, "epsilon_end": 0.2}
    first = rl_training.DQN(
        env_id="CartPole-v1", total_timesteps=40, log_interval=20, algo_kwargs=settings
    )
    result = rl_training.load(first.learn().checkpoint_path).learn(80)
    assert [m["epsilon"] for _, m in metric_lines(result.run_dir)] == pytest.approx(
        [0.6, 0.2, 0.2, 0.2]
    )
    assert rl_training.load(result.run_dir).config.total_timesteps == 80


@pytest.mark.parametrize("env", [Unseeded, Wearing])
@pytest.mark.parametrize("step", [50, 52])
def test_an_environment_that_cannot_be_replayed_is_truncated_with_one_warning(small, env, step):
    first = small(env=env, num_envs=2, algo_kwargs={"buffer_capacity": 200})
    resumed = rl_training.load(first.learn(step).run_dir, env=env)
    with pytest.warns(TrainingWarning, match="could not be replayed") as caught:
        resumed.learn(step + 1)
    assert len(caught) == 1
    assert len(resumed.agent.replay) >= step  # the queues were flushed, not dropped
    assert stored(resumed.agent)["dones"][:step].sum() == stored(first.agent)["dones"].sum()


class Machine(Drift):
    """It repeats its first `alike` readings, and no later one."""

    def __init__(self, alike):
        super().__init__(limit=None)
        self.alike, self.wear = alike, np.random.default_rng().uniform(1, 2)

    def reset(self, **arguments):
        obs, info = super().reset(**arguments)
        return obs + self.wear * (self.alike == 0), info

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + self.wear * (self.steps >= self.alike), *rest


@pytest.mark.parametrize("alike", [0, 1, 5])
@pytest.mark.parametrize("vector", [False, True])
def test_no_old_command_goes_out_once_a_reading_has_differed(small, alike, vector):
    def made(machine):
        return lambda: SyncVectorEnv([lambda: machine]) if vector else machine

    path = small(env=made(Machine(alike)), eval_interval=0).learn(50).run_dir
    with pytest.warns(TrainingWarning, match="could not be replayed"):
        rl_training.load(path, env=made(machine := Machine(alike))).learn(60)
    assert machine.all_steps == alike + 10


def test_hardware_is_not_replayed(small):
    path, env = small(env=Drift, restore_env=False, eval_interval=0).learn(50).run_dir, Drift()
    rl_training.load(path, env=lambda: env).learn(60)
    assert env.all_steps == 10


def test_an_endless_episode_stops_being_recorded(small, monkeypatch):
    monkeypatch.setattr(episode, "MAX_RECORDED_STEPS", 30)
    path = (
        small(env_kwargs={"limit": None}, env_id="Drift-v0", eval_interval=0)
        .learn(50)
        .checkpoint_path
    )
    assert stored_arrays(path)["run/collector/episodes/actions"] == b""
    with pytest.warns(TrainingWarning, match="could not be replayed"):
        assert rl_training.load(path).learn().metrics["total_steps"] == 120


@pytest.mark.parametrize("damage", ["truncated", "missing", "networks", "replay"])
def test_a_folder_falls_back_to_its_previous_checkpoint(small, damage):
    expected = small().learn()
    latest = small(checkpoint_interval=30).learn(callbacks=[At(100)]).checkpoint_path
    if damage == "truncated":
        latest.write_bytes(latest.read_bytes()[:-9])
    elif damage == "missing":
        latest.unlink()
    else:
        flip_a_bit_in(latest, damage)
    with pytest.warns(TrainingWarning, match="previous checkpoint, from step 90"):
        result = rl_training.load(latest.parent.parent).learn()
    assert result.checkpoint_path == latest
    assert_same_run(result, expected)


def test_a_folder_with_two_damaged_checkpoints_is_refused(small):
    result = small().learn()
    for name in ("latest", "previous"):
        result.checkpoint_path.with_stem(name).write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"latest.* is empty.*previous.* is empty"):
        rl_training.load(result.run_dir)


def test_predicting_never_reads_replay(small):
    model = small()
    path = model.learn(60).checkpoint_path
    flip_a_bit_in(path, "replay")
    loaded = rl_training.load(path)
    np.testing.assert_array_equal(loaded.q_values([1, 2, 3]), model.q_values([1, 2, 3]))
    with pytest.raises(CheckpointError, match="corrupt"):
        loaded.learn()


def test_a_loaded_model_outlives_its_file(small):
    whole, parted = small(), small()
    whole.learn()
    parted.learn(60)
    loaded = rl_training.load(parted.save("model"))
    Path("model").unlink()
    loaded.learn()
    assert parameters(loaded) == parameters(whole)


def test_an_outdated_checkpoint_never_overwrites_its_folder(small):
    folder = small().learn(60).run_dir
    first, second = rl_training.load(folder), rl_training.load(folder)
    kept = first.learn()
    with pytest.warns(TrainingWarning, match="new folder"):
        assert second.learn(80).run_dir != folder
    assert rl_training.load(kept.run_dir).total_steps == metric_lines(folder)[-1][0] == 120


def test_a_moved_folder_goes_on_where_it_is(small):
    moved = Path(shutil.move(small().learn(60).run_dir, "elsewhere")).absolute()
    assert rl_training.load("elsewhere").learn().run_dir == moved


def test_the_best_checkpoint_can_be_trained_on_from_an_empty_replay(small):
    best = rl_training.load(small().learn().best_checkpoint_path)
    start, updates = best.total_steps, best.agent.updates
    with pytest.warns(TrainingWarning, match="no replay"):
        best.learn(start + 40)
    assert best.agent.updates == updates + 11


def test_a_folder_has_one_writer(small):
    folder = small().learn(20).run_dir

    def intrude(model):
        with pytest.raises(InputError, match="in use"):
            rl_training.load(folder).learn()

    assert rl_training.load(folder).learn(callbacks=[At(40, intrude)]).metrics["total_steps"] == 120


def test_checkpoints_follow_the_clock_by_default(small, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    result = small().learn(30)
    assert rl_training.load(result.checkpoint_path.with_stem("previous")).total_steps == 29


def test_elsewhere_the_run_goes_on_and_says_so(small, monkeypatch):
    folder = small().learn(60).run_dir
    monkeypatch.setattr(saving, "cpu_name", lambda: "Abacus")
    with pytest.warns(TrainingWarning, match="not bit for bit: cpu .* is now Abacus"):
        assert rl_training.load(folder).learn().metrics["total_steps"] == 120


def materialised(node):
    if isinstance(node, dict):
        return {key: materialised(value) for key, value in node.items()}
    if isinstance(node, list):
        return [materialised(value) for value in node]
    return read(node, node.shape, node.dtype) if isinstance(node, StoredArray) else node


def test_a_checkpoint_from_a_missing_gpu_loads(small):
    model = small()
    tree = materialised(read_checkpoint(model.learn().checkpoint_path).tree)
    tree["agent"]["options"]["device"] = tree["run"]["config"]["device"] = "cuda:99"
    write_checkpoint(Path("gpu"), tree)
    np.testing.assert_allclose(
        rl_training.load("gpu").q_values([1, 2, 3]), model.q_values([1, 2, 3]), rtol=1e-4
    )


def test_a_migrations_warning_is_given_once_when_the_run_next_steps(small):
    tree = materialised(read_checkpoint(small().learn(20).checkpoint_path).tree)
    tree["run"]["progress"]["warning"] = "Its scores were of another kind."
    write_checkpoint(Path("old"), tree)
    model = rl_training.load("old")
    with pytest.warns(TrainingWarning, match="of another kind"):
        folder = model.learn(40).run_dir
    assert rl_training.load(folder).learn(60).metrics["total_steps"] == 60


def test_replay_is_saved_and_loaded_without_a_second_copy():
    agent = rl_training.DQNAgent(10_000, 2, hidden_sizes=[1], buffer_capacity=500)
    obs, zeros = np.ones((500, 10_000), np.float32), np.zeros(500)
    agent.add_transitions(obs, zeros, zeros, obs, zeros, zeros)
    peaks = []
    for action in (lambda: agent.save("agent"), lambda: rl_training.load("agent").replay.open()):
        tracemalloc.start()
        action()
        peaks.append(tracemalloc.get_traced_memory()[1] / (2 * obs.nbytes))
        tracemalloc.stop()
    assert peaks[0] < 0.1
    assert peaks[1] < 1.3
