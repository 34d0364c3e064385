"""Giving an agent other settings before its first update, in the middle of its episodes."""

from rl_training.agents.agent import Agent
from rl_training.agents.clock import EXPERIENCE, SINCE_COPY, STEPS
from rl_training.agents.episodes import Episodes
from rl_training.agents.tape import Tape
from rl_training.config.settings import Settings


def _play(tape: Tape, agent: Agent) -> None:
    episodes, steps = agent.episodes, agent.parts.steps
    firsts = {int(places[0]) for places in tape.episodes()}
    for time, row in enumerate(tape.rows[: len(tape)].tolist()):
        if time in firsts:
            steps.obs[row], steps.first[row] = tape.before[time], True
            agent.begin(steps)
        if episodes.arrays.memory.size:
            agent.executor.act(episodes.arrays, None)
        episodes.actions[row] = tape.actions[time]
        if episodes.holds:
            episodes.holds.follow(row)
        tape.play(time, steps)
        agent.store(steps, row, row + 1)


def _catch_up(old: Episodes, agent: Agent) -> None:
    """Episodes may have begun, and actions been chosen, that no step has come of yet."""
    new, steps = agent.episodes, agent.parts.steps
    steps.obs[:], steps.allowed[:] = old.present, old.allowed
    steps.first[:] = old.running & ~(new.running & (new.present == old.present).all(1))
    agent.begin(steps)
    new.cut(steps, ~old.running)
    if new.arrays.memory.size:
        agent.executor.act(new.arrays, None)
    new.actions[:] = old.actions
    if new.holds:
        new.holds.keep()
    if old.repeats and new.repeats:
        new.repeats.restore(old.repeats.state())


def revise(agent: Agent, tape: Tape, settings: Settings) -> None:
    """The agent goes on as if it had always had these settings. The tape has all its steps.

    With another `action_repeat`, those steps say nothing about its actions, so replay is empty.
    Modules that the user holds stay the agent's, so then their shapes must not change.
    """
    old = agent.parts
    twin = Agent.of(new := old.revised(settings))
    twin.replay.open()
    twin.set_rows(old.episodes.rows)
    new.steps.masked = old.replay.masked
    if old.executor.lent:
        new.executor.restore(old.executor.state())
        new.executor.adopt(old.executor)
    if settings.action_repeat == old.settings.action_repeat:
        _play(tape, twin)
    _catch_up(old.episodes, twin)
    for index in (STEPS, EXPERIENCE, SINCE_COPY):
        new.clock.counts[index] = old.clock.counts[index]
    agent.take_in_run(new)
