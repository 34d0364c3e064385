"""`auto`'s warm-up: its steps are kept on a tape, and surveyed just before the first update."""

import logging

from rl_training.agents.agent import Agent
from rl_training.agents.clock import EXPERIENCE
from rl_training.agents.revision import revise
from rl_training.agents.tape import LONGEST_TAPE, Tape
from rl_training.config.train import TrainConfig
from rl_training.errors import warn
from rl_training.policy.past import Past
from rl_training.replay.replay import rows_that_fit
from rl_training.run.findings import Finding, findings_of
from rl_training.run.progress import Progress
from rl_training.run.recipes import Keys, Task
from rl_training.run.survey import FEWEST_STEPS, survey_of

_log = logging.getLogger(__name__)


def begin_warm_up(agent: Agent, config: TrainConfig) -> None:
    """Only random steps show what a task is like, and only features are surveyed."""
    steps = min(agent.settings.learning_starts - 1, LONGEST_TAPE)
    is_random = config.dataset is None and not config.starts_trained
    if is_random and steps >= FEWEST_STEPS and not agent.observations.layout.images:
        agent.parts.record(steps)


def _with_same_shapes(finding: Finding) -> Finding:
    if steps := finding.keys.get("history"):
        warn(
            f"{finding.reason}, but auto cannot add history, because agent.networks has been "
            f"used and the networks would change shape. Set algo_kwargs.history to {steps}."
        )
        return Finding({}, f"{finding.reason}, but the networks were in use")
    return finding._replace(keys={k: x for k, x in finding.keys.items() if k != "embedding_size"})


def _findings(agent: Agent, tape: Tape, now: Keys, progress: Progress) -> list[Finding]:
    """There are none if the user's own calls of the agent have come in between."""
    given, experience = progress.given_to_auto, agent.parts.clock.counts[EXPERIENCE]
    is_whole = experience == len(tape) and tape.rows.max() < agent.episodes.rows
    if given is None or agent.updates or not is_whole:
        return []
    task = Task(agent.observations.layout, agent.actions, progress.time_limit)
    survey = survey_of(tape, agent.actions)
    if agent.parts.constraints.max_moves:  # held actions could move only once in each hold
        given = {"action_repeat": now["action_repeat"]} | given
    findings = findings_of(task, survey, progress.planned_timesteps, now, given)
    return list(map(_with_same_shapes, findings)) if agent.executor.lent else findings


def end_warm_up(agent: Agent, tape: Tape, config: TrainConfig, progress: Progress) -> TrainConfig:
    """Revise the agent by what its full tape shows, and return the config that it then has."""
    keys = now = config.algo_kwargs
    for finding in _findings(agent, tape, now, progress):
        _log.info("%s", finding)
        progress.findings.append(str(finding))
        keys = keys | finding.keys
    if keys == now:
        agent.parts.tape = None
        return config
    settings = type(agent.settings)(**keys)
    past = Past(settings, agent.observations.layout, agent.actions, agent.parts.constraints)
    room = rows_that_fit(past.layout)
    if settings.buffer_capacity > room and "buffer_capacity" not in (progress.given_to_auto or ()):
        settings = settings.replace(buffer_capacity=room)  # history makes its rows wider
    revise(agent, tape, settings)
    keys = settings.active()
    progress.before_findings = {key: now[key] for key in keys if keys[key] != now[key]}
    return config.replace(algo_kwargs=keys)
