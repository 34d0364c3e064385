"""The one training loop: offline updates and then steps, with pauses to report and to save."""

import contextlib
import math
import time

from rl_training.agents.diagnostics import diagnostics
from rl_training.config.constraints import breaches
from rl_training.config.train import TrainConfig
from rl_training.errors import warn
from rl_training.run.callbacks import Callbacks, Metrics
from rl_training.run.collector import Collector
from rl_training.run.evaluation import Request
from rl_training.run.signals import StopRequest
from rl_training.run.state import RunState
from rl_training.run.store import Store

CHECKPOINT_SECONDS = 300.0  # unless `checkpoint_interval` is set
_UPDATES_AT_ONCE = 8  # offline, between two looks at the time and at signals
_DIAGNOSTICS_INTERVAL = 50_000  # and at each evaluation


def train(state: RunState, total: int, store: Store, notify: Callbacks, stop: StopRequest) -> None:
    """Go on to step `total`, to the run's `stop_return`, or until `stop` is requested."""
    with contextlib.closing(Collector(state.rollout, stop, notify)) as collector:
        _train(state, total, store, notify, stop, collector)


def _train(
    state: RunState,
    total: int,
    store: Store,
    notify: Callbacks,
    stop: StopRequest,
    collector: Collector,
) -> None:
    agent, config, progress = state.agent, state.config, state.progress
    end = config.offline_updates + total
    patience = CHECKPOINT_SECONDS if config.checkpoint_interval is None else math.inf
    notify("on_start", state.summary())
    _report_if_due(state, end, store, notify, stop)  # a run that stopped just before one owes it
    while state.position < end and not (stop.requested or progress.reached_goal):
        deadline, step = store.saved_at + patience, agent.total_steps
        if state.position < config.offline_updates:
            _learn_offline(state, deadline, stop)
        else:
            last = int(min(total, step + state.warm_up_left()))
            store.describe()
            collector.collect(_next_pause(state, step, last), deadline)
        stop.unpause()
        store.describe()
        _report_if_due(state, end, store, notify, stop)
        if _on_multiple(state, config.checkpoint_interval) or time.perf_counter() >= deadline:
            store.save()
    if config.limits and state.position == end and progress.best_return is None:
        warn(_unkept_limits(config, progress.metrics))


def _unkept_limits(config: TrainConfig, metrics: Metrics) -> str:
    if not config.eval_interval:
        return "It is not known whether the policy keeps the limits, because eval_interval is 0."
    return (
        "No evaluation kept the limits, so this run has no best checkpoint. In the last one, "
        f"{breaches(config.limits, metrics)}. Train for longer, or check that they can be kept."
    )


def _next_pause(state: RunState, done: int, total: int) -> int:
    """In the count of the phase that the run is in, as the intervals are."""
    config = state.config
    intervals = (config.log_interval, config.eval_interval, config.checkpoint_interval)
    return min([total, *((done // interval + 1) * interval for interval in intervals if interval)])


def _done_in_phase(state: RunState) -> int:
    return state.agent.total_steps or state.position


def _on_multiple(state: RunState, interval: int | None) -> bool:
    return interval is not None and interval > 0 and _done_in_phase(state) % interval == 0


def _has_passed_multiple(state: RunState, interval: int) -> bool:
    """Since the last line of metrics, which need not fall on one."""
    return _done_in_phase(state) % interval < state.position - state.progress.reported_step


def _learn_offline(state: RunState, deadline: float, stop: StopRequest) -> None:
    agent = state.agent
    pause = _next_pause(state, agent.updates, state.config.offline_updates)
    while (left := pause - agent.updates) > 0:
        agent.update(min(left, _UPDATES_AT_ONCE))
        if stop.pausing or time.perf_counter() >= deadline:
            return


def _report_if_due(
    state: RunState, end: int, store: Store, notify: Callbacks, stop: StopRequest
) -> None:
    config, progress, step = state.config, state.progress, state.position
    last = step in (config.offline_updates, end)  # of a phase
    evaluating = config.eval_interval and (last or _on_multiple(state, config.eval_interval))
    due = last or evaluating or _on_multiple(state, config.log_interval)
    if not due or step == progress.reported_step:
        return
    speed = store.speed() or progress.metrics.get("steps_per_second", 0.0)  # if it was owed
    metrics = state.counters() | {"steps_per_second": round(speed, 1)}
    if evaluating:
        tracer = state.tracer(for_plots=True)
        request = Request(state.policy(), progress.horizon, tracer=tracer, stop=stop)
        if (scores := state.evaluator(config.eval_episodes, None, request)) is None:
            return
        metrics |= scores
    with state.lock.mutex:
        if evaluating or _has_passed_multiple(state, _DIAGNOSTICS_INTERVAL):
            metrics |= diagnostics(state.agent.executor, state.agent.replay)
        metrics, progress.logged = progress.logged | metrics, {}
    store.append(step, metrics)
    if evaluating:
        store.save_if_best(_judge(state, metrics), tracer.traces)
        notify("on_eval", metrics)
    notify("on_log", metrics)


def _judge(state: RunState, metrics: Metrics) -> float | None:
    """Note an evaluation, and return its merit if it can make the best checkpoint."""
    config, progress, mean = state.config, state.progress, metrics["eval_return_mean"]
    if not config.keeps_limits(metrics):
        return None
    if progress.best_return is None or mean > progress.best_return:
        progress.best_return = mean
    progress.reached_goal = config.stop_return is not None and mean >= config.stop_return
    if (merit := config.merit(metrics)) is None:
        warn(
            f"best_metric is {config.best_metric}, which no episode has given at step "
            f"{progress.reported_step:,}, so this evaluation cannot make a best checkpoint."
        )
    return merit
