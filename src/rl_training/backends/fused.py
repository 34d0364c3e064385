"""A learner's updates and acting, each through a compiled function."""

from collections.abc import Callable

from rl_training.algorithms.learner import Learner
from rl_training.backends.acting import Forward
from rl_training.backends.batches import Batches
from rl_training.backends.eager import Seeded
from rl_training.compiler import CompiledFunction, Counter, Workspace, host_target
from rl_training.compiler.explanation import explain
from rl_training.compiler.program import BatchAxes
from rl_training.compiler.targets.target import FLOAT32, target_for

_WORDING = {  # the compiler's phrases, as the manual has them for a learner
    "the counter": "the update's number",
    "between calls": "between updates",
    "Earlier calls": "Earlier updates",
}


class FusedBackend:
    """The functions that it gives raise `RefusedError` for code that cannot be compiled.

    The learner is `watched` for changes if the user's code can reach it. Its loss always is.
    With `on_torch`, a rare branch of an update runs on torch instead, and that is told why.
    `precision` is the updates'. Acting is always in float32, as an exported policy is.
    """

    fixed_shapes = True

    def __init__(
        self,
        learner: Learner,
        threads: int,
        watched: bool = True,
        on_torch: Callable[[str], None] | None = None,
        precision: str = FLOAT32,
    ) -> None:
        self._update_target = target_for(precision)
        self._learner, self._workspace, self._watched = learner, Workspace(threads), watched
        self._on_torch, self._updates = on_torch, list[CompiledFunction]()
        self.nan_origins: list[str] = []

    def _compiled(
        self, function: Callable[[], None], axes: BatchAxes, shared: bool
    ) -> CompiledFunction:
        learner = self._learner
        return CompiledFunction(
            function,
            roots=[learner if self._watched else learner.loss_fn],
            trusted=not self._watched,
            counter=Counter(learner, "updates"),
            batch_axes=axes,
            workspace=self._workspace if shared else Workspace(),
            unwatched=(Forward.__module__, Batches.__module__),
            wording=_WORDING,
        )

    def outputs(self, forward: Forward) -> Seeded:
        """A few rows would leave most lanes empty, so they have features in the lanes."""
        lanes = host_target().lanes
        many = [(x, axis) for x, axis in forward.batch_axes if 2 * x.shape[axis] > lanes]
        return self._compiled(forward.outputs, many, shared=bool(many))

    def update(self, batches: Batches) -> Seeded:
        update = self._compiled(batches.learn, batches.batch_axes, shared=True)
        update.on_torch, update.on_nan = self._on_torch, self.nan_origins.append
        update.target, self._updates = self._update_target, [update]
        return update

    def target_copy(self) -> Seeded:
        return self._compiled(self._learner.sync_targets, [], shared=False)

    def explain(self) -> str:
        return explain("The update", self._updates, [])
