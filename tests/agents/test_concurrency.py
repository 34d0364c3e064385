"""One agent, under several threads and under signals."""

import copy
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rl_training
from rl_training import Callback, DQNAgent, interrupts
from rl_training.errors import InputError
from rl_training.run.signals import StopRequest
from tests.helpers import parameters, stored_arrays
from tests.run.test_resume import At, assert_same_run
from tests.tasks import Drift

STATES = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)


def started(backend, **settings):
    settings |= {"hidden_sizes": [9, 7], "batch_size": 8, "n_step": 3, "learning_starts": 4}
    agent = DQNAgent(3, 2, seed=0, backend=backend, device="cpu", **settings)
    agent.start(STATES[0])
    for state in STATES[1:9]:
        agent.step(1.0, state)
    return agent


def saved(agent):
    agent.save("agent")
    return stored_arrays("agent")


@pytest.fixture
def quick_switches():
    found = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(found)


def test_calls_from_several_threads_equal_the_same_calls_in_turn(backend, quick_switches):
    def call(agent, kind, number):
        if kind == "save":
            return agent.save(f"saved-{number}") or stored_arrays(f"saved-{number}")
        if kind == "step":
            return agent.step(0.5, STATES[number])
        return agent.update() if kind == "update" else agent.q_values(STATES[:20]).tobytes()

    agent, order = started(backend), []

    class Recording:
        """The agent's own mutex, which also notes the order of the calls that take it."""

        def __init__(self, mutex):
            self.mutex, self.release, self.local = mutex, mutex.release, threading.local()

        def acquire(self, *args, **kwargs):
            held = self.mutex.acquire(*args, **kwargs)
            if held and self.local.number not in order:
                order.append(self.local.number)
            return held

    agent.lock.mutex = mutex = Recording(agent.lock.mutex)
    kinds = np.random.default_rng(1).choice(["step", "update", "predict"] * 5 + ["save"], 120)

    def in_thread(number):
        mutex.local.number = number
        return call(agent, kinds[number], number)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(in_thread, range(len(kinds)), timeout=100))
    alone = started(backend)
    assert all(call(alone, kinds[number], number) == results[number] for number in order)
    assert len(order) == len(kinds)


def test_predictions_from_two_threads_are_the_true_ones(backend, quick_switches):
    agent, batches = started(backend), STATES.reshape(40, 10, 3) * 5
    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(
            list(pool.map(agent.predict, batches)), list(map(agent.predict, batches))
        )


def test_a_busy_loop_does_not_keep_the_agent_from_another_thread():
    agent = started("fused")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(lambda: [agent.predict(STATES[0]) for _ in range(5)])
        while not answer.done():
            agent.update(50)
    assert len(answer.result()) == 5


def test_while_a_model_learns_other_threads_predict_or_are_refused(small):
    expected, model = small().learn(), small()

    def from_another_thread(model):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(model.predict, STATES[0]).result() in (0, 1, 2)
            for call in (model.evaluate, model.learn, model.close, model.agent.reset):
                assert isinstance(pool.submit(call).exception(), InputError)
            assert "is learning" in str(pool.submit(model.agent.start, STATES[0]).exception())

    assert_same_run(model.learn(callbacks=At(60, from_another_thread)), expected)


def signalled_at_line(number, work, signals):
    """Whether `work` was interrupted, by signals before the `number`-th line of the library's."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("rl_training"):
            return None
        if event == "line" and next(lines) == number:
            for one in signals:
                signal.raise_signal(one)
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.fixture
def default_handler():
    found = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, found) is signal.default_int_handler


def test_an_interrupted_step_is_whole_or_not_taken(backend, default_handler):
    agent, twin = (started(backend, prioritized=True, normalize_obs=True) for _ in range(2))
    taken = 0
    for line in range(0, 80, 2):
        before = agent.total_steps
        assert signalled_at_line(line, lambda: agent.step(1.0, STATES[9]), [signal.SIGINT] * 2)
        if agent.total_steps > before:
            twin.step(1.0, STATES[9])
            taken += 1
    assert taken > 25
    assert saved(agent) == saved(twin)


def test_signals_while_handlers_are_swapped_leave_later_steps_protected(default_handler):
    agent, swap = started("fused"), interrupts.Deferral.begin.__code__

    def twice(frame, event, argument):
        """Before the first handler is swapped, and again as the swap is about to be undone."""
        if event == "c_call" and frame.f_code is swap and argument.__name__ == "signal":
            sys.settrace(lambda *_: signal.raise_signal(signal.SIGINT))
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(twice)
    with pytest.raises(KeyboardInterrupt):
        agent.step(1.0, STATES[9])
    assert agent.total_steps == 8
    assert not interrupts.deferral.active  # or no later call would swap them


def test_a_stand_in_that_was_left_behind_is_removed_by_the_next_step(default_handler):
    agent = started("fused")
    interrupts.deferral.begin()
    left = signal.getsignal(signal.SIGINT)
    interrupts.deferral.end()
    signal.signal(signal.SIGINT, left)
    agent.step(1.0, STATES[9])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_runs_handler_that_was_left_behind_swallows_no_interrupt(default_handler):
    (stop := StopRequest()).begin()
    left = signal.getsignal(signal.SIGINT)
    stop.end()
    with pytest.raises(KeyboardInterrupt):
        left(signal.SIGINT, None)


def test_a_step_that_hangs_can_be_interrupted_and_is_never_saved(default_handler, monkeypatch):
    agent = started("torch")
    agent.save("before")
    monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", -1)
    assert signalled_at_line(60, lambda: agent.step(1.0, STATES[9]), [signal.SIGINT])
    for call in (lambda: agent.save("after"), agent.update):
        with pytest.raises(InputError, match="interrupted in the middle"):
            call()
    agent.load("before")
    assert agent.update()


@pytest.mark.parametrize("line", [0, 7, 33, 61, 150, 420])
def test_a_second_interrupt_leaves_no_half_step_in_a_model(small, default_handler, line):
    expected, model = small().learn(), small()

    class Arming(Callback):
        def on_log(self, model, metrics):
            if metrics["total_steps"] == 60:
                sys.settrace(self.trace)

    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
        return trace if frame.f_globals["__name__"].startswith("rl_training") else None

    Arming.trace = staticmethod(trace)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(callbacks=Arming())
    finally:
        sys.settrace(None)
    assert_same_run(model.learn(), expected)


def test_a_second_interrupt_gets_out_of_an_environment_and_saves(small, default_handler):
    class Hanging(Drift):
        def step(self, action):
            while self.all_steps == 50:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    expected, model = small().learn(), small(env=Hanging, eval_env=Drift)
    with pytest.raises(KeyboardInterrupt):
        model.learn()
    resumed = rl_training.load(model._run.state.location.folder.path, env=Drift, eval_env=Drift)
    assert resumed.total_steps == 50
    assert_same_run(resumed.learn(), expected)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="Windows has no signal for users")
def test_the_programs_own_handler_runs_between_two_steps_of_a_run(small):
    expected, model, seen = small().learn(), small(), []
    found = signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append(model.total_steps))

    def in_the_next_store(frame, event, argument):
        if frame.f_code.co_name == "store":
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)

    try:
        result = model.learn(callbacks=At(60, lambda _: sys.settrace(in_the_next_store)))
    finally:
        assert signal.signal(signal.SIGUSR1, found) is handler
    assert seen == [61]
    assert_same_run(result, expected)


def test_a_model_learns_in_another_thread(small):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(small().learn, 30).result().metrics["total_steps"] == 30


@pytest.mark.parametrize("threads", [1, 2])
def test_a_copy_of_a_model_goes_on_as_the_model_does(small, threads):
    model = small(threads=threads, num_envs=2)
    model.learn(60)
    twin = copy.deepcopy(model)
    twin.learn(120)
    assert model.total_steps == 60
    with pytest.warns(UserWarning, match="new folder"):
        model.learn(120)
    assert parameters(twin) == parameters(model)
