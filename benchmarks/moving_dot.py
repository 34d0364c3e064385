"""A task from pixels that costs next to nothing to draw, so that the learner is what is timed."""

import gymnasium
import numpy as np

SIDE, DOT, SPEED = 84, 8, 4  # in pixels


class MovingDot(gymnasium.Env):
    """Steer a white square onto a red one. The reward is minus their distance."""

    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._dot, self._goal = self.np_random.uniform(0, SIDE - DOT, (2, 2))
        return self._draw(), {}

    def step(self, action: np.ndarray) -> tuple:
        self._dot = np.clip(self._dot + SPEED * action, 0, SIDE - DOT)
        reward = -float(np.linalg.norm(self._dot - self._goal)) / SIDE
        return self._draw(), reward, False, False, {}

    def _draw(self) -> np.ndarray:
        image = np.full((SIDE, SIDE, 3), 32, np.uint8)
        for position, colour in ((self._goal, (255, 64, 64)), (self._dot, (255, 255, 255))):
            top, left = position.astype(int)
            image[top : top + DOT, left : left + DOT] = colour
        return image
