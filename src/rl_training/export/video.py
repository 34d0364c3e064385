"""Recording one episode as an MP4 or a GIF, without a display."""

import contextlib
import ctypes.util
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium
import imageio_ffmpeg
import numpy as np
from PIL import Image

from rl_training.envs.factory import EnvMaker, require_single, spec_of
from rl_training.errors import InputError, TrainingError, describe
from rl_training.export.drawing import Painter, game_picture
from rl_training.export.playing import Moment, action_names, bin_centres, play
from rl_training.run.state import RunState
from rl_training.storage.atomic import replacing

_PALETTE = "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"
FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "quality": 7, "output_params": ["-f", "mp4"]},
    ".gif": {
        "codec": "gif",
        "quality": None,
        "pix_fmt_out": "pal8",
        "output_params": ["-filter_complex", _PALETTE, "-f", "gif"],
    },
}
_FASTEST_GIF = 50  # frames a second. Browsers slow down any that are faster


def _without_a_display(env_id: str) -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    chosen = os.environ.get("DISPLAY") or os.environ.get("MUJOCO_GL") or sys.platform != "linux"
    if chosen or "mujoco" not in str(spec_of(env_id).entry_point):
        return
    for library in ("OSMesa", "EGL"):
        if ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = library.lower()
            return
    raise InputError(
        "Without a display, MuJoCo draws with OSMesa or EGL, and neither is installed. "
        "On Debian or Ubuntu, run: apt install libosmesa6"
    )


def _follow_the_robot(env: gymnasium.Env) -> None:
    """Gymnasium's default MuJoCo camera may stand still, and a runner soon leaves its view."""
    task: Any = env.unwrapped
    if getattr(getattr(task, "mujoco_renderer", None), "camera_id", None) == -1:
        with contextlib.suppress(KeyError):  # the model has no such camera
            task.mujoco_renderer.camera_id = task.model.camera("track").id


def _picture(env: gymnasium.Env, env_id: str) -> Image.Image:
    try:
        frame = np.asarray(env.render())
    except Exception as error:
        raise InputError(f"{env_id} cannot be drawn. {describe(error)}") from error
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise InputError(f"{env_id} cannot be drawn: its render() gives no RGB array.")
    return game_picture(frame)


def record(
    run: RunState, output: Path, seed: int, max_steps: int | None, fps: float | None
) -> Moment:
    """Write one greedy episode, and return its last moment."""
    config = run.config
    if config.env_id is None:
        raise InputError(
            "This run's environment came from a Python function, so it cannot be made here. "
            "Register it with Gymnasium, and train by its id."
        )
    _without_a_display(config.env_id)
    drawn = config.replace(env_kwargs=config.env_kwargs | {"render_mode": "rgb_array"})
    with contextlib.closing(EnvMaker(drawn, conventions=run.environments.conventions)()) as env:
        require_single(env)
        _follow_the_robot(env)
        centres, learner = None, run.agent.executor.learner
        if learner.distributional:  # quantiles move, so a first pass finds their range
            centres = bin_centres(
                list(play(run, env, seed, max_steps if learner.support is None else 1))
            )
        fps = fps or (
            60 / config.atari.frame_skip if config.atari else env.metadata.get("render_fps") or 30
        )
        every = int(np.ceil(fps / _FASTEST_GIF)) if output.suffix.lower() == ".gif" else 1
        moments = play(run, env, seed, max_steps)
        moment = next(moments)
        paint = Painter(_picture(env, config.env_id), action_names(run, env), centres)
        options = FORMATS[output.suffix.lower()] | {"fps": fps / every, "macro_block_size": 2}
        with replacing(output) as new:
            options = options | {"ffmpeg_log_level": "error"}
            writer = imageio_ffmpeg.write_frames(str(new), paint.size, **options)
            with contextlib.closing(writer):
                writer.send(None)
                for moment in itertools.chain([moment], moments):  # noqa: B020
                    if moment.step % every == 0 or moment.action is None:
                        writer.send(paint(_picture(env, config.env_id), moment).tobytes())
            if not new.stat().st_size:
                raise TrainingError(f"FFmpeg could not write {output}.")
    return moment
