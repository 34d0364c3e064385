"""From `auto`'s survey of its warm-up to settings, each with its reason."""

from typing import NamedTuple

from rl_training.run.recipes import Keys, Task, discount, for_falls, for_holds, horizon_of
from rl_training.run.survey import Survey

_DECISIONS = 100  # at least, in an episode
_FEWEST_DECISIONS = 1_000  # in a run
_SHORTEST_HOLD = 5  # a shorter one would gain little
_REGULATOR_HORIZON = 20  # strides
_REGULATOR_PRECISION = 8  # it keeps features far closer to their targets than a warm-up does
_NARROW_NOISE = 0.35
_HISTORY_OF_HOLDS = 8  # decisions


class Finding(NamedTuple):
    keys: Keys
    reason: str

    def __str__(self) -> str:
        chosen = ", ".join(f"{key}: {value}" for key, value in self.keys.items())
        return f"{self.reason}, so auto takes {chosen}." if chosen else f"{self.reason}."


def _episode_length(task: Task, survey: Survey) -> int:
    limit = task.time_limit or survey.time_limit
    return survey.longest if survey.terminates or not limit else limit


def _stride(task: Task, survey: Survey, steps: int, total: int) -> int:
    """The steps that can count as one, where little happens in so many `steps`."""
    stride = min(steps, _episode_length(task, survey) // _DECISIONS, total // _FEWEST_DECISIONS)
    return stride if stride >= _SHORTEST_HOLD else 1


def _needs_exact_moves(task: Task, survey: Survey) -> bool:
    """Holding such a switch would only add ripple, or step over a goal."""
    return survey.pace.is_direct and not task.actions.continuous


def _hold(task: Task, survey: Survey, total: int, now: Keys, given: Keys) -> Finding:
    pace = survey.pace
    calm = pace.calm if pace.pays_late else pace.calm // _REGULATOR_PRECISION
    if (repeat := _stride(task, survey, calm, total)) == 1 or _needs_exact_moves(task, survey):
        return Finding({}, "The warm-up shows no need to hold actions")
    reason = f"No feature changes much in {pace.calm} steps"
    fixed = sorted(given.keys() & {"gamma", "v_min", "v_max"})  # their units would change
    if fixed := fixed + ["hindsight"] * now["hindsight"]:
        return Finding({}, f"{reason}, but {fixed[0]} is set, so actions are not held")
    # The steps so far did not hold their actions, so the warm-up begins again.
    keys = {"action_repeat": repeat, "learning_starts": 2 * now["learning_starts"]}
    return Finding(keys | for_holds(given | now, total), reason)


def _horizon(task: Task, survey: Survey, total: int, repeat: int) -> Finding:
    length, stride = _episode_length(task, survey), _stride(task, survey, survey.pace.moved, total)
    task = task._replace(time_limit=task.time_limit or survey.time_limit)
    if stride == 1 or (_needs_exact_moves(task, survey) and not survey.pace.pays_late):
        steps = repeat * horizon_of(task, repeat)
        reason = f"A horizon of {steps} steps suits the length of the episodes"
    elif survey.pace.pays_late:
        steps = min(length, 2 * _DECISIONS * stride)
        reason = f"Actions act slowly and may pay late, which needs a horizon of {steps} steps"
    else:
        steps = max(_REGULATOR_HORIZON * stride, horizon_of(task))
        reason = f"Actions act slowly and rewards follow, which needs a horizon of {steps} steps"
    return Finding({"gamma": discount(min(max(steps / repeat, 2), 1_000))}, reason)


def _history(survey: Survey, repeat: int, now: Keys) -> Finding:
    if survey.hidden is None:
        return Finding({}, "The warm-up shows no need for history")
    if now.get("recurrent"):
        return Finding({}, f"{survey.hidden.reason}, which the recurrent layer can learn")
    steps = max(survey.hidden.steps, _HISTORY_OF_HOLDS * repeat * (repeat > 1))
    return Finding({"history": min(steps, survey.longest, 10_000)}, survey.hidden.reason)


def _pessimism(task: Task, survey: Survey, repeat: int, given: Keys) -> Finding:
    if survey.terminates:
        targets = for_falls(task) if repeat == 1 and "n_step" not in given else {}
        return Finding({"pessimism": 1.0} | targets, "Episodes can terminate")
    return Finding({"pessimism": 0.0}, "No episode terminated")


def _noise(survey: Survey, given: Keys) -> Finding:
    """Wide and held noise finds distant rewards, and ways past a fall.

    Elsewhere the policy learns to leave a part of the task to its noise, and its greedy actions
    then get stuck.
    """
    if survey.terminates or not survey.is_rewarding:
        return Finding({}, "Rewards may be hard to find, so exploration noise stays wide")
    bound = {} if "target_entropy" in given else {"max_std": _NARROW_NOISE}  # it may need more
    return Finding({"noise_repeat": 1} | bound, "Random actions already find rewards")


def findings_of(task: Task, survey: Survey, total: int, now: Keys, given: Keys) -> list[Finding]:
    """`now` are the run's `algo_kwargs`. Those that the user has `given` are not decided."""
    found: dict[str, Finding] = {}
    repeat = now["action_repeat"]
    if "action_repeat" not in given:
        found["action_repeat"] = hold = _hold(task, survey, total, now, given)
        repeat = hold.keys.get("action_repeat", repeat)
    found["gamma"] = _horizon(task, survey, total, repeat)
    found["history"] = _history(survey, repeat, now)
    if task.actions.continuous:
        found["pessimism"] = _pessimism(task, survey, repeat, given)
        if repeat == 1:
            found["noise_repeat"] = _noise(survey, given)
    return [
        Finding({key: x for key, x in finding.keys.items() if key not in given}, finding.reason)
        for name, finding in found.items()
        if name not in given
    ]
