"""What format 1 kept for each environment is all in format 2's arrays."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from safetensors import safe_open
from safetensors.numpy import load_file

import rl_training
from rl_training.networks.encoders import Encoder
from rl_training.spaces.observations import observations_for, observations_from, space_in
from rl_training.storage.file import read_checkpoint
from tests.storage.keep_release import FIXTURES, env_of


@pytest.mark.filterwarnings("ignore:Training goes on .* not bit for bit")
@pytest.mark.parametrize("name", ["n_step_dqn-dict-masks", "ddpg", "c51-gru", "c51-images"])
def test_running_episodes_of_format_1_go_on(name):
    shutil.unpack_archive(FIXTURES / "release-0.1.0.zip")
    path = f"checkpoints/{name}.safetensors"
    with safe_open(path, "numpy") as file:
        rows = json.loads(file.metadata()["state"])["agent"]["core"]["experience"]["rows"]
    old = {key.removeprefix("agent/core/experience/rows/"): a for key, a in load_file(path).items()}
    model = rl_training.load(path, env=env_of(name))
    new, waiting = model.agent.episodes.state(), 0
    for number, row in enumerate(rows):
        assert new["running"][number] == (f"{number}/obs" in old)
        for field in ("obs", "allowed", "action", "memory", "next_memory"):
            if (kept := old.get(f"{number}/{field}")) is not None:
                now = new["actions" if field == "action" else field][number]
                np.testing.assert_array_equal(now, kept.ravel())
        for age, step in enumerate(row["queue"]):
            np.testing.assert_array_equal(
                new["windows"]["obs"][waiting], old[f"{number}/queue/{age}/obs"]
            )
            assert new["windows"]["rewards"][waiting] == step["reward"]
            waiting += 1
    assert waiting == new["windows"]["lengths"].sum()
    model.learn(50)  # with no warning that an episode could not be replayed


def test_the_header_does_not_grow_with_environments_or_waiting_steps(small):
    def arrays(**fields):
        return len(read_checkpoint(small(**fields).learn().checkpoint_path).arrays)

    assert arrays(num_envs=30, algo_kwargs={"n_step": 9}) == arrays()


def test_images_of_format_1_stay_unpadded_and_stay_images():
    shutil.unpack_archive(FIXTURES / "release-0.1.0.zip")
    tree = read_checkpoint(Path("checkpoints/c51-images.safetensors")).tree
    saved = tree["agent"]["observations"][0] | {"shape": [32, 40], "high": 1}
    old = observations_from(observations_from([saved]).describe())
    assert Encoder(old.layout, "auto").size == 64  # one block of 25 pixels a side
    new = observations_for(Box(0, 1, (32, 40)))
    assert not new.layout.images
    assert space_in(old.describe()) == space_in(new.describe())
