"""The rules that a run began under, where they are not settings. It keeps them to its end."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """The defaults are a new run's. `storage/migrations.py` has those of earlier formats."""

    scores_task_rewards: bool = True  # or every reward wrapper is left out of the scores
    needs_autoreset_mode: bool = True  # or a vector environment without one resets at the next step
    copies_queued_obs: bool = True  # for wrappers that keep observations which may be overwritten
    follows_budget: bool = True  # `auto` chooses its schedules again for a higher total


CURRENT = Conventions()
