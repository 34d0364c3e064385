"""A run's folder while others read it, and on file systems without locks."""

import errno
import os
from pathlib import Path

import pytest

import rl_training
from rl_training import Callback
from rl_training.errors import InputError, TrainingWarning
from rl_training.run.folder import sole_writer
from tests.helpers import parameters
from tests.run.test_resume import assert_same_run


def test_training_goes_on_while_each_of_its_checkpoints_is_held_open(small):
    held = []

    class Reader(Callback):
        def on_log(self, model, metrics):
            for path in Path("runs").glob("*/checkpoints/*.safetensors"):
                held.append((path.stem, rl_training.load(path)))

    expected = small(checkpoint_interval=15, output_dir="alone").learn()
    result = small(checkpoint_interval=15).learn(callbacks=[Reader()])
    assert_same_run(result, expected)
    assert {name for name, _ in held} == {"latest", "previous", "best"}
    first = held[0][1]  # its file has been replaced, and its replay is read only now
    with pytest.warns(TrainingWarning, match="new folder"):
        first.learn()
    assert parameters(first) == parameters(rl_training.load(result.run_dir))


def fail_to_lock(monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl", reason="Windows has no flock"), "flock", flock)


def test_a_lock_that_the_system_refuses_is_not_said_to_be_held(monkeypatch):
    fail_to_lock(monkeypatch, errno.ENOLCK)
    with pytest.raises(InputError, match=r"Cannot write .* No locks"), sole_writer(Path("run")):
        pass


@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_file_system_without_locks_still_gives_a_folder_one_writer(monkeypatch):
    fail_to_lock(monkeypatch, errno.ENOSYS)
    with (
        sole_writer(Path("run")),
        pytest.raises(InputError, match="in use"),
        sole_writer(Path("run")),
    ):
        pass
    with sole_writer(Path("run")):
        pass
