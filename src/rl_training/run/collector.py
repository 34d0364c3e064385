"""The inner loop of a managed run: the agent acts, the environments step, and the agent stores."""

import time

from rl_training.run.rollout import Listener, Rollout
from rl_training.run.signals import StopRequest


def collect(
    rollout: Rollout, until: int, deadline: float, stop: StopRequest, listener: Listener
) -> None:
    """Take at least one row, and go on to step `until`, the deadline or a request to pause.

    A round has a step of every environment, but a run can pause after any one row of it.
    """
    agent, envs, steps, now = rollout.agent, rollout.envs, rollout.steps, time.perf_counter
    rows, finished, total = steps.rows, envs.finished, agent.total_steps
    lock, mutex = agent.lock, agent.lock.mutex
    random_steps = agent.settings.learning_starts * rollout.warms_up
    while True:
        if not rollout.chosen:
            if envs.reset_due:
                try:
                    envs.reset(rollout.seeds)
                finally:
                    with mutex:
                        agent.begin(steps)
            with mutex:
                agent.act(False, total < random_steps)
            rollout.chosen, steps.stored, envs.stepped = True, 0, 0
        start = steps.stored
        end = rows if until - total >= rows else min(rows, start + until - total)
        try:
            if envs.stepped < end:
                envs.step(agent.episodes.actions, end)
        except BaseException:  # the rows before the one that failed are not lost
            rollout.store(envs.stepped, None)
            raise
        if finished:
            rollout.store(end if listener is None else min(end, finished[0][0] + 1), listener)
        else:
            with mutex:
                agent.store(steps, start, end)
            rollout.chosen = end < rows
        if lock.starving:
            lock.hand_over()
        total = agent.total_steps
        if total >= until or stop.pausing or now() >= deadline:
            return
