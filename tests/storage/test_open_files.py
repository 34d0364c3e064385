"""Checkpoints that are replaced, deleted or overwritten while they are being read."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rl_training.errors import CheckpointError, DamagedCheckpointError
from rl_training.storage import atomic, tree
from rl_training.storage.file import read_checkpoint, write_checkpoint

LATEST, PREVIOUS, SIZE = Path("latest é"), Path("previous 前"), 20_000


def write(number):
    write_checkpoint(LATEST, {"values": np.arange(SIZE, dtype=np.int64) + number}, PREVIOUS)


def number_in(checkpoint):
    (number,) = set(tree.read(checkpoint.tree["values"], (SIZE,), np.int64) - np.arange(SIZE))
    return number


def test_readers_keep_their_data_and_stop_no_writer():
    loaded = []
    for number in range(4):
        write(number)
        loaded.append(read_checkpoint(LATEST))
    assert number_in(read_checkpoint(PREVIOUS)) == 2
    LATEST.rename("damaged")
    PREVIOUS.unlink()
    assert [number_in(checkpoint) for checkpoint in loaded] == [0, 1, 2, 3]
    loaded.clear()
    atomic.remove_partial_writes(Path())
    assert os.listdir() == ["damaged"]


@pytest.mark.parametrize("length", [None, 0])
def test_a_file_that_is_overwritten_in_place_is_not_called_damaged(length):
    write(1), write(2)
    os.utime(LATEST, (0, 0))  # the two writes could fall in one tick of the clock
    loaded = read_checkpoint(LATEST)
    LATEST.write_bytes(PREVIOUS.read_bytes()[:length])
    with pytest.raises(CheckpointError, match="overwritten after it was loaded") as caught:
        number_in(loaded)
    assert not isinstance(caught.value, DamagedCheckpointError)


def test_threads_read_one_checkpoint_at_once(monkeypatch):
    monkeypatch.setattr(tree, "_CHUNK", 256)
    write(5)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(number_in, [read_checkpoint(LATEST)] * 8)) == {5}


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_reads_while_its_parent_is_halfway(monkeypatch):
    write(5)
    loaded, statuses, crc32 = read_checkpoint(LATEST), [], tree.zlib.crc32

    def fork_after_a_chunk(*arguments):
        monkeypatch.setattr(tree.zlib, "crc32", crc32)
        if not (child := os.fork()):
            try:
                os._exit(number_in(loaded))
            finally:
                os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return crc32(*arguments)

    monkeypatch.setattr(tree, "_CHUNK", SIZE)
    monkeypatch.setattr(tree.zlib, "crc32", fork_after_a_chunk)
    assert (number_in(loaded), statuses) == (5, [5])


@pytest.mark.parametrize(("held", "earlier"), [(LATEST, 1), (LATEST, 2), (PREVIOUS, 2)], ids=ascii)
def test_a_writer_waits_for_another_program_to_close_the_file(held, earlier):
    for number in range(earlier):
        write(number)
    with held.open("rb") as file:
        threading.Timer(0.2, file.close).start()
        write(earlier)
    assert [number_in(read_checkpoint(path)) for path in (PREVIOUS, LATEST)] == [
        earlier - 1,
        earlier,
    ]


@pytest.mark.parametrize("killed", [False, True])
def test_a_file_that_was_moved_aside_comes_back_if_its_writer_gets_no_further(monkeypatch, killed):
    path, replace = Path("best"), os.replace
    atomic.write_text(path, "old")

    def as_on_windows(source, target):
        if source.name == "new":
            raise PermissionError if target.exists() else KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_on_windows)
        if killed:
            patch.setattr(atomic, "_remove", lambda scratch: None)
        with pytest.raises(KeyboardInterrupt):
            atomic.write_text(path, "new")
    assert path.exists() != killed
    atomic.remove_partial_writes(Path())
    assert (os.listdir(), path.read_text()) == (["best"], "old")


def test_a_folder_is_never_moved_aside():
    Path("folder/inside").mkdir(parents=True)
    with pytest.raises((IsADirectoryError, PermissionError)):
        atomic.write_text(Path("folder"), "text")
    assert Path("folder/inside").is_dir()
