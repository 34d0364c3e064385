"""The frames of a video: the game, and beside it the return distribution of each action."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rl_training.export.playing import Moment, histograms

_HEIGHT, _WIDEST, _HEADER, _PANEL, _MARGIN = 384, 640, 32, 336, 14
_INK, _FAINT, _CHOSEN, _OTHER = "#1f2328", "#d8dee4", "#0072b2", "#a8b0ba"
_MOST_ROWS = 9


def game_picture(frame: np.ndarray) -> Image.Image:
    """A rendered frame at the video's size. Small ones keep their sharp pixels."""
    if frame.dtype != np.uint8:
        frame = frame.clip(0, 1) * 255 if frame.max() <= 1 else frame.clip(0, 255)
        frame = frame.astype(np.uint8)
    picture = Image.fromarray(frame).convert("RGB")
    scale = min(_HEIGHT / picture.height, _WIDEST / picture.width)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    resampling = Image.Resampling.NEAREST if scale > 1.5 else Image.Resampling.LANCZOS
    return picture.resize(size, resampling)


class Painter:
    """`centres` are the returns that get a bar, or None for an agent without distributions."""

    def __init__(self, game: Image.Image, names: list[str], centres: np.ndarray | None) -> None:
        self._names, self._centres = names, centres
        self._left = game.width + game.width % 2  # video codecs want even sides
        self.size = (self._left + (0 if centres is None else _PANEL), _HEIGHT + _HEADER)
        self._font, self._small = ImageFont.load_default(15), ImageFont.load_default(12)

    def __call__(self, game: Image.Image, moment: Moment) -> Image.Image:
        canvas = Image.new("RGB", self.size, "white")
        canvas.paste(game, (0, _HEADER + (_HEIGHT - game.height) // 2))
        draw = ImageDraw.Draw(canvas)
        status = f"step {moment.step:,}     return {round(moment.total_reward, 2):,g}"
        draw.text((_MARGIN, _HEADER // 2), status, _INK, self._font, "lm")
        if self._centres is not None:
            self._distributions(draw, moment, self._centres)
        return canvas

    def _distributions(
        self, draw: ImageDraw.ImageDraw, moment: Moment, centres: np.ndarray
    ) -> None:
        left, right, bottom = self._left + _MARGIN, self.size[0] - _MARGIN, self.size[1] - 24
        draw.text((left, _HEADER // 2), "Expected discounted return", _INK, self._font, "lm")
        masses = histograms(moment, centres)
        means = (moment.support * moment.probabilities).sum(1)  # type: ignore[operator]
        taken = 0 if len(masses) == 1 else moment.action
        best_first = sorted(range(len(means)), key=lambda row: (row != taken, -means[row]))
        rows = sorted(best_first[:_MOST_ROWS])
        height, width = (bottom - _HEADER) / len(rows), (right - left) / len(centres)
        for place, row in enumerate(rows):
            top, floor = _HEADER + place * height, _HEADER + (place + 1) * height - 2
            colour = _CHOSEN if row == taken else _OTHER
            for bar, mass in enumerate(masses[row] / masses[rows].max() * (height - 20)):
                if mass >= 0.5:
                    x = left + bar * width
                    draw.rectangle((x, floor - mass, x + max(0, width - 2), floor), colour)
            draw.line((left, floor + 1, right, floor + 1), _FAINT)
            ink = _CHOSEN if row == taken else _INK
            draw.text((left, top + 2), self._names[row], ink, self._small)
            draw.text((right, top + 2), f"mean {means[row]:.2f}", ink, self._small, "ra")
        ticks = ((left, 0, "la"), ((left + right) / 2, 0.5, "ma"), (right, 1, "ra"))
        for x, share, anchor in ticks:
            value = centres[0] + share * (centres[-1] - centres[0])
            draw.text((x, bottom + 4), f"{round(float(value), 2):g}", _INK, self._small, anchor)
