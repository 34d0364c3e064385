"""`action_travel`: how far the continuous actions move, each as a share of its range."""

import numpy as np

from rl_training.spaces.actions import Actions, boxes_in


class Travel:
    """A row for each episode. Its first action is no move. `move` is written to be compiled."""

    def __init__(self, actions: Actions, rows: int) -> None:
        boxes = boxes_in(actions)
        self._columns = np.concatenate([np.arange(x.start, x.stop) for _, x in boxes])
        # A Box of whole numbers moves only when its rounded value does.
        self._steps = np.concatenate([box.whole_steps().ravel() for box, _ in boxes])
        self.last, self.begun = np.zeros((rows, len(self._columns))), np.zeros(rows, bool)

    def move(self, row: int, action: np.ndarray) -> float:
        """The travel to this action, which is in the learner's units."""
        total = 0.0
        for index in range(len(self._columns)):
            share, steps = (float(action[self._columns[index]]) + 1) / 2, self._steps[index]
            if steps > 0:
                share = int(share * steps + 0.5) / steps
            total += abs(share - self.last[row, index])
            self.last[row, index] = share
        total = total if self.begun[row] else 0.0
        self.begun[row] = True
        return total
