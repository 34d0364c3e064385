import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import rl_training
from rl_training.errors import CheckpointError, InputError
from rl_training.storage.file import read_checkpoint, write_checkpoint
from tests.helpers import ROOT
from tests.run.test_resume import materialised

PATH = Path("file")
TREE = {
    "text": "é",
    "big": 2**100,
    "list": [None, 0.1, {"crossed": np.arange(6.0).reshape(2, 3).T}],
    "empty": np.zeros((0, 3), np.uint8),
    "flags": np.array([True, False]),
    "größe/重み": np.int8([3]),
}


def written():
    write_checkpoint(PATH, TREE)
    return PATH.read_bytes()


def test_a_tree_comes_back_whole_and_other_tools_can_read_it():
    written()
    np.testing.assert_equal(materialised(read_checkpoint(PATH).tree), TREE)
    np.testing.assert_equal(
        safetensors.numpy.load_file(PATH)["list/2/crossed"], TREE["list"][2]["crossed"]
    )


def test_every_truncation_is_called_one():
    data = written()
    for length in range(1, len(data)):
        PATH.write_bytes(data[:length])
        with pytest.raises(CheckpointError, match="is truncated"):
            read_checkpoint(PATH)


def test_every_flipped_bit_is_noticed():
    data, messages = written(), []
    for position in range(len(data)):
        for bit in range(8):
            flipped = bytearray(data)
            flipped[position] ^= 1 << bit
            PATH.write_bytes(flipped)
            with pytest.raises(CheckpointError) as caught:
                read_checkpoint(PATH).verify()
            messages.append(str(caught.value))
    others = [message for message in messages if "is corrupt" not in message]
    assert all("newer" in message for message in others), others  # the version's own digit
    assert len(others) <= 3


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"a/b": np.ones(1), "a": {"b": np.zeros(1)}}, "two arrays as a/b"),
        ({"a": np.ones(1, np.complex64)}, "a, which is complex64"),
    ],
)
def test_what_would_not_load_is_not_written(tree, cause):
    before = written()
    with pytest.raises(InputError, match=cause):
        write_checkpoint(PATH, tree)
    assert PATH.read_bytes() == before


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("data", "{}")
    return data.getvalue()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: PATH.write_bytes(b""), "is empty"),
        (lambda: PATH.write_bytes(zipped()), "zip archive"),
        (lambda: torch.save(Trap(), PATH), r"\.pt"),
        (lambda: torch.save(Trap(), PATH, _use_new_zipfile_serialization=False), "pickle"),
        (lambda: PATH.write_text("algo: dqn\nenv_id: CartPole-v1\n"), "not an rl-training"),
        (lambda: safetensors.numpy.save_file({"a": np.ones(2)}, PATH), "safetensors file, but not"),
        (lambda: PATH.write_bytes(written()[:-1]), "is truncated"),
        (lambda: PATH.write_bytes(written() + b"\0"), "is corrupt"),
        (lambda: PATH.write_bytes(written().replace(b'version":"3"', b'version":"9"')), "newer"),
        (lambda: None, "no checkpoint"),
    ],
)
@pytest.mark.parametrize("command", ["eval", "resume"])
def test_a_bad_file_is_named_for_what_it_is(cli, write, cause, command):
    write()
    outcome = cli(command, "--checkpoint", PATH)
    assert (outcome.status, outcome.out) == (2, "")
    with pytest.raises(CheckpointError, match=cause) as caught:
        rl_training.load(PATH)
    assert outcome.err == f"error: {caught.value}\n"
    assert not Path("sprung").exists()


def places(node, path=()):
    yield path
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in children:
        yield from places(child, (*path, key))


HUGE = 2**70
JUNK = [
    None,
    True,
    -1,
    0,
    3,
    HUGE,
    1.5,
    float("nan"),
    "",
    "os:x",
    [],
    [1],
    {},
    {"a": 1},
    np.ones(2),
]
OF_THE_TASK = {"observations", "actions", "env_id", "env_kwargs", "wrappers", "atari", "vectorized"}


@pytest.mark.filterwarnings("ignore::rl_training.errors.TrainingWarning")
@pytest.mark.filterwarnings("ignore:NumPy will stop allowing")  # NumPy 1 takes a negative seed
@settings(max_examples=250, phases=[Phase.generate])  # one changed value needs no shrinking
@given(st.data())
def test_a_crafted_state_with_valid_checksums_works_or_is_refused(data):
    tree = materialised(read_checkpoint(ROOT / "tests/fixtures/format-1.safetensors").tree)
    ours = [p for p in places(tree) if p and "networks" not in p[:-2]]
    ours = [p for p in ours if "env_kwargs" not in p[:-1]]  # those values are the environment's
    *parents, last = place = data.draw(st.sampled_from(ours))
    node = tree
    for key in parents:
        node = node[key]
    node[last] = junk = data.draw(st.sampled_from(JUNK))
    assume(junk is not HUGE or last not in ("learning_rate", "actor_lr", "critic_lr"))  # diverges
    write_checkpoint(PATH, tree)
    try:
        model = rl_training.load(PATH)
        model.agent.replay.open()  # it is read on first use
    except CheckpointError:
        return
    steps = model.total_steps
    try:
        assert model.predict([0, 0, 0]).size == 1
        assert model.learn(30).metrics["total_steps"] == 30
    except InputError:
        # A sound model of another environment is refused when it meets this one, before any step.
        if not OF_THE_TASK.intersection(place[1:3]) or model.total_steps != steps:
            raise


@pytest.mark.parametrize(
    ("part", "key"), [("progress", "reached_goal"), ("conventions", "follows_budget")]
)
def test_an_array_in_place_of_a_flag_is_refused(part, key):
    tree = materialised(read_checkpoint(ROOT / "tests/fixtures/format-1.safetensors").tree)
    tree["run"][part][key] = np.ones(2)
    write_checkpoint(PATH, tree)
    with pytest.raises(CheckpointError):
        rl_training.load(PATH)


@given(st.data())
def test_a_mangled_header_is_refused(data):
    original = written()
    start = data.draw(st.integers(0, len(original) - 1))
    junk = data.draw(st.binary(max_size=9) | st.sampled_from([b"[" * 5000, b"null", b'"', b"-1"]))
    mangled = original[:start] + junk + original[start + data.draw(st.integers(0, 30)) :]
    if mangled != original:
        PATH.write_bytes(mangled)
        with pytest.raises(CheckpointError, match=r"is corrupt|is truncated|not an|newer"):
            read_checkpoint(PATH).verify()
