"""A learner's updates and acting, each through a compiled function."""

from rl_training.algorithms.learner import Learner
from rl_training.backends.acting import Forward
from rl_training.backends.batches import Batches
from rl_training.backends.eager import Seeded
from rl_training.compiler.function import CompiledFunction
from rl_training.compiler.runtime.program import Workspace
from rl_training.compiler.targets.target import target


class FusedBackend:
    """The functions that it gives raise `RefusedError` for code that cannot be compiled."""

    fixed_shapes = True

    def __init__(self, learner: Learner, threads: int, watched: bool = True) -> None:
        self._learner, self._workspace, self._watched = learner, Workspace(threads), watched

    def outputs(self, forward: Forward) -> Seeded:
        """A few rows would leave most lanes empty, so they have features in the lanes."""
        many = [(x, axis) for x, axis in forward.batch_axes if 2 * x.shape[axis] > target().lanes]
        workspace = self._workspace if many else Workspace(1)
        return CompiledFunction(
            "outputs", forward.outputs, self._learner, many, workspace, self._watched
        ).call

    def update(self, batches: Batches) -> Seeded:
        return CompiledFunction(
            "learn",
            batches.learn,
            self._learner,
            batches.batch_axes,
            self._workspace,
            self._watched,
        ).call
