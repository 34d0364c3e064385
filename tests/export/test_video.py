import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from tests.tasks import Drift


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return [
        np.frombuffer(frame, np.uint8).reshape(height, width, 3).astype(int) for frame in reader
    ]


@pytest.mark.parametrize(
    ("algo", "kwargs", "name"),
    [
        ("c51", {}, "a.mp4"),
        ("qr_dqn", {"recurrent": "gru"}, "a.gif"),
        ("td3", {"critic": "categorical"}, "a.mp4"),
        ("dqn", {}, "a.GIF"),
    ],
)
def test_a_video_shows_the_episode_that_eval_plays(cli, small, algo, kwargs, name):
    task = {"env_id": "Painted-v0", "env_kwargs": {"continuous": algo == "td3"}}
    folder = small(algo, kwargs, **task).learn(40).run_dir
    outcome = cli("record", "--checkpoint", folder, "--output", name, "--seed", 3)
    played = json.loads(outcome.values["metrics"])
    scored = cli("eval", "--checkpoint", folder, "--seed", 3, "--num-episodes", 1).values
    assert played["episode_return"] == json.loads(scored["metrics"])["eval_return_mean"]
    frames = frames_of(name)
    red = [int((frame[200, :, 0] - frame[200, :, 1] > 150).sum()) for frame in frames]
    assert red == pytest.approx(
        [274 / 15 * step for step in range(played["episode_length"] + 1)], abs=3
    )
    blue = frames[1][..., 2] - frames[1][..., 0] > 100
    assert (blue.sum() > 1000) == (algo != "dqn")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5", "MinAtar/Breakout-v1"])
def test_real_games_need_no_display(cli, small, monkeypatch, env_id):
    monkeypatch.delenv("DISPLAY", raising=False)
    small("c51", env_id=env_id, eval_interval=0).save("model")
    assert cli("record", "--checkpoint", "model", "--output", "a.gif", "--max-steps", 3).status == 0
    with Image.open("a.gif") as video:
        assert (
            video.n_frames,
            len(video.convert("RGB").crop((0, 40, 280, 400)).getcolors()) > 2,
        ) == (4, True)


def test_what_cannot_be_recorded_is_refused(cli, small):
    small(env=Drift).save("own")
    small().save("blind")
    for name, output, cause in [
        ("own", "a.mp4", "Python function"),
        ("blind", "a.mp4", "render_mode"),
        ("blind", "a.avi", ".mp4 or .gif"),
    ]:
        outcome = cli("record", "--checkpoint", name, "--output", output)
        assert (outcome.status, cause in outcome.err, Path(output).exists()) == (2, True, False)
