from pathlib import Path

import numpy as np
import pytest

from rl_training import Callback, TrainConfig
from rl_training.envs.factory import EnvMaker, time_limit
from rl_training.errors import ConfigError
from rl_training.run.progress import Progress
from rl_training.run.spec import require_same_run, resolve
from tests.helpers import stored


def game(env_id, env_kwargs=None, **atari):
    config = TrainConfig(algo="dqn", env_id=env_id, atari=atari, env_kwargs=env_kwargs)
    return EnvMaker(resolve(config))()


@pytest.mark.parametrize(("env_id", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_a_step_is_four_frames_under_either_id(env_id, sticky):
    env = game(env_id)
    first, _ = env.reset(seed=0)
    before = env.unwrapped.ale.getEpisodeFrameNumber()
    obs = env.step(2)[0]
    assert env.unwrapped.ale.getEpisodeFrameNumber() == before + 4
    assert (obs.shape, obs.dtype, time_limit(env)) == ((4, 84, 84), np.uint8, 27_000)
    np.testing.assert_array_equal(obs[:3], first[1:])
    assert env._settings.sticky_actions == sticky


def test_the_background_can_be_made_black():
    plain, black = (
        game("ALE/Pong-v5", subtract_background=on).reset(seed=0)[0] for on in (False, True)
    )
    np.testing.assert_array_equal(black, abs(plain - np.median(plain)))
    assert (black == 0).mean() > 0.7 > (plain == 0).mean()


def test_cropping_keeps_the_rows_between():
    env = game("ALE/Pong-v5", crop_top=34, crop_bottom=16, screen_size=160, frame_skip=1)
    env.reset(seed=0)
    frame = env.step(0)[0][-1]
    np.testing.assert_array_equal(frame, env.unwrapped.ale.getScreenGrayscale()[34:194])
    with pytest.raises(ConfigError, match=r"^atari.crop_top .* 210 rows"):
        game("ALE/Pong-v5", crop_top=200, crop_bottom=10)


def test_preprocessing_is_adjustable():
    env = game(
        "ALE/Pong-v5", frame_skip=2, frame_stack=3, screen_size=42, noop_max=0, fire_on_reset=False
    )
    env.reset(seed=0)
    assert env.step(0)[0].shape == (3, 42, 42)
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 2


def test_a_seed_decides_a_game_whatever_was_played_before():
    def play(env, seed):
        env.reset(seed=seed)
        return [env.step(t % 6)[0].tobytes() for t in range(60)]

    used = game("ALE/SpaceInvaders-v5")
    assert play(used, 1) != play(used, 2) == play(game("ALE/SpaceInvaders-v5"), 2)


def test_a_game_that_ends_during_the_no_ops_is_reset_cleanly():
    env = game("BreakoutNoFrameskip-v4", {"max_num_frames_per_episode": 3})
    for seed in range(5):
        env.reset(seed=seed)
        assert not env.unwrapped.ale.game_over()


def test_training_sees_lives_and_signs_but_scores_are_raw_and_for_whole_games(small):
    games = []

    class Games(Callback):
        def on_episode_end(self, model, metrics):
            games.append(metrics)
            model.stop()

    settings = {"n_step": 1, "learning_starts": 5000, "buffer_capacity": 5000, "encoder": "small"}
    model = small(
        env_id="QbertNoFrameskip-v4", algo_kwargs=settings, eval_interval=0, log_interval=0
    )
    model.learn(5000, callbacks=[Games()])
    replay = stored(model.agent)
    assert games[0]["episode_length"] == len(replay["dones"])
    assert (replay["dones"].sum(), set(replay["rewards"])) == (4, {0, 1})
    assert games[0]["episode_return"] >= 25 * replay["rewards"].sum()


@pytest.mark.parametrize("fire", [None, False])
def test_a_player_who_never_serves_loses_breakout_unless_fire_is_off(fire):
    env = game("ALE/Breakout-v5", fire_after_life_loss=fire, screen_size=8)
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(300)) == (fire is None)
    assert env.unwrapped.ale.lives() == (0 if fire is None else 4)


def test_a_run_from_before_fire_was_pressed_is_still_the_run_of_its_config():
    config = TrainConfig(algo="dqn", env_id="ALE/Breakout-v5")
    saved = resolve(config).model_dump()
    assert saved["atari"].pop("fire_after_life_loss") is True
    old = TrainConfig(**saved)
    assert not old.atari.fire_after_life_loss
    progress = Progress(config.total_timesteps)
    require_same_run(Path("run"), old, progress, config)


def test_a_game_seen_through_its_ram_repeats_without_loading_its_rom(monkeypatch):
    def play(seed):
        env.reset(seed=seed)
        return [env.step(t % 4)[0].tobytes() for t in range(40)]

    config = TrainConfig(algo="dqn", env_id="ALE/Breakout-v5", env_kwargs={"obs_type": "ram"})
    env = EnvMaker(resolve(config))()
    monkeypatch.setattr(env.unwrapped, "load_game", pytest.fail)
    assert play(1) != play(2) == play(2)
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 160
