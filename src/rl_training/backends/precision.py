"""Whether an update's large products take their factors in bfloat16."""

from rl_training.algorithms.learner import Learner
from rl_training.backends.users_code import updates_with_users_code
from rl_training.compiler.targets.target import BFLOAT16, FLOAT32, PAIRS, host_target
from rl_training.config.train import AgentOptions

# Where bfloat16 was measured to be faster and to learn as well. docs/precision.md links the runs.
_WORK_FOR_BFLOAT16 = 40_000_000  # multiply-adds of one pass over the batch
_MEASURED_CPUS = ("znver5",)


def wanted_precision(options: AgentOptions, learner: Learner) -> str:
    """`auto` keeps a user's code in float32, because nothing says that it learns as well."""
    if options.precision != "auto":
        return options.precision
    target, work = host_target(), learner.settings.batch_size * learner.multiply_adds()
    pays = target.cpu in _MEASURED_CPUS and target.has(PAIRS) and work >= _WORK_FOR_BFLOAT16
    return BFLOAT16 if pays and not updates_with_users_code(learner) else FLOAT32
