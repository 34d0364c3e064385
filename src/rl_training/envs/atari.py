"""Atari games with the usual preprocessing, where a reset's seed decides the whole game."""

from typing import Any

import cv2
import gymnasium
import numpy as np

from rl_training.config.train import AtariSettings
from rl_training.envs.episode import LIFE_LOST
from rl_training.errors import ConfigError


class AtariGame(gymnasium.Wrapper):
    """Whole games with raw scores. Training applies life loss and reward clipping itself.

    `env` must skip no frames and have no sticky actions. Both are done here, from this wrapper's
    generator, because ALE's own can be seeded only by loading the ROM again, which is slow.
    """

    def __init__(self, env: gymnasium.Env, settings: AtariSettings) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        env.reset(seed=0)
        self._settings, self._ale = settings, game.ale
        self._power_on = game.ale.cloneState(include_rng=True)
        meanings = game.get_action_meanings()
        legal = {button.name: button for button in game.ale.getLegalActionSet()}
        self._buttons = [legal[meaning] for meaning in meanings]
        fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._fire = fire if settings.fire_on_reset else None
        self._serve = fire if settings.fire_after_life_loss else None
        frames = game.ale.getInt("max_num_frames_per_episode")
        self.max_episode_steps = -(-frames // settings.frame_skip) if frames > 0 else None
        height, width = game.ale.getScreenDims()
        if (cropped := settings.crop_top + settings.crop_bottom) >= height:
            raise ConfigError(
                f"atari.crop_top and atari.crop_bottom leave out {cropped} rows, "
                f"and this game's screen has {height}.",
                ("atari", "crop_top" if settings.crop_top else "crop_bottom"),
            )
        self._screens = np.zeros((2, height, width), np.uint8)
        self._rows = slice(settings.crop_top, height - settings.crop_bottom)
        shape = (settings.frame_stack, settings.screen_size, settings.screen_size)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self._stack = np.zeros(shape, np.uint8)
        self._rng = np.random.default_rng()
        self._held = self._lives = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        noop_max = self._settings.noop_max
        self._start(int(self._rng.integers(1, noop_max + 1)) if noop_max else 0, self._fire)
        if self._ale.game_over():  # the no-ops used the game up
            self._start(0, None)
        self._lives = self._ale.lives()
        self._stack = np.repeat(self._frame()[None], len(self._stack), axis=0)
        return self._stack, {"lives": self._lives}

    def _start(self, noops: int, press: int | None) -> None:
        self._ale.restoreState(self._power_on)
        self._ale.reset_game()
        self._held = 0
        for _ in range(noops):
            self._ale.act(0)
        self._ale.getScreenGrayscale(self._screens[0])
        self._screens[1] = self._screens[0]
        if press is not None:
            self._held = 0 if self._serve is None else press  # a sticky no-op must not swallow it
            self._play(press)

    def _play(self, action: int) -> float:
        """Hold an action for the skipped frames, and keep the last two screens."""
        ale, skip, sticky = self._ale, self._settings.frame_skip, self._settings.sticky_actions
        reward = 0.0
        for frame in range(skip):
            if not sticky or self._rng.random() >= sticky:
                self._held = action
            reward += ale.act(self._buttons[self._held])
            if frame >= skip - 2:
                ale.getScreenGrayscale(self._screens[frame % 2])
        if skip == 1:
            self._screens[1] = self._screens[0]
        return reward

    def _frame(self) -> np.ndarray:
        """Some games draw a sprite only on every other screen."""
        brightest = np.maximum(self._screens[0, self._rows], self._screens[1, self._rows])
        frame = cv2.resize(brightest, self._stack.shape[1:], interpolation=cv2.INTER_AREA)
        if not self._settings.subtract_background:
            return frame
        return cv2.absdiff(frame, np.full_like(frame, np.bincount(frame.ravel()).argmax()))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, ale = self._play(int(action)), self._ale
        if self._serve is not None and ale.lives() < self._lives and not ale.game_over():
            self._held = self._serve
            reward += self._play(self._serve)
        self._stack = np.concatenate([self._stack[1:], self._frame()[None]])
        before, self._lives = self._lives, ale.lives()
        info = {"lives": self._lives, LIFE_LOST: self._lives < before}
        return self._stack, reward, ale.game_over(with_truncation=False), ale.game_truncated(), info
