"""An environment in another process, so that slow ones can step side by side."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from rl_training.envs.factory import surface_of
from rl_training.envs.faults import RAISED, RemoteError, located
from rl_training.envs.wrapping import Surface
from rl_training.errors import InputError, describe

Answer = tuple[bool, Any]  # whether a call succeeded, and its result or its error

_SECONDS_TO_CLOSE = 3
_DIED = "its process has died."


class Server:
    """The environment's side. Its first call, `make`, is given the function that makes it."""

    def __init__(self) -> None:
        self._env: Any = None

    def answer(self, method: str, argument: Any) -> Answer:
        try:
            if method == "make":
                self._env = argument()
                if isinstance(self._env, gymnasium.vector.VectorEnv):
                    raise InputError("it is a vector environment, which steps its copies itself.")
                return True, surface_of(self._env)
            if method == "reset":
                return True, self._env.reset(**argument)
            return True, self._env.step(argument)
        except RAISED as error:
            return False, str(error) if isinstance(error, InputError) else located(error)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


class RemoteEnv(gymnasium.Env):
    """The run's side. A call can be begun early, and is then awaited by the same call in full."""

    _begun: str | None = "make"

    @abstractmethod
    def _not_made(self, cause: str) -> str: ...

    @abstractmethod
    def _send(self, method: str, argument: Any) -> None: ...

    @abstractmethod
    def _receive(self) -> Answer: ...

    @functools.cached_property
    def surface(self) -> Surface:
        try:
            return self._result()
        except RemoteError as error:
            raise InputError(self._not_made(str(error))) from None

    def wait_until_made(self) -> None:
        self.observation_space, self.action_space = self.surface.spaces

    def _result(self) -> Any:
        succeeded, answer = self._receive()
        self._begun = None
        if not succeeded:
            raise RemoteError(answer)
        return answer

    def _begin(self, method: str, argument: Any) -> None:
        if self._begun != method:
            self.wait_until_made()
            if self._begun is not None:  # a step of an episode that has been given up
                self._receive()
            self._begun = method
            self._send(method, argument)

    def begin_step(self, action: Any) -> None:
        self._begin("step", action)

    def begin_reset(self, seed: int | None, options: Any) -> None:
        self._begin("reset", {"seed": seed} | ({"options": options} if options else {}))

    def step(self, action: Any) -> Any:
        self.begin_step(action)
        return self._result()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.begin_reset(seed, options)
        return self._result()


def _exit_after_the_run() -> None:
    """An environment that hangs never finds the pipe closed."""
    run = multiprocessing.parent_process()
    assert run is not None
    run.join()
    time.sleep(_SECONDS_TO_CLOSE)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


def _leave_signals_to_the_run(pipe: Connection) -> None:
    """A terminal or a scheduler signals every process. The run saves, then closes the pipe."""
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    # Not SIG_IGN, which the environment's own processes would inherit, so none could be ended.
    signal.signal(signal.SIGTERM, lambda number, frame: None)

    def in_forked_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        pipe.close()  # or the run would wait for ever if this process died

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_forked_child)


def _serve(pipe: Connection, make: Callable[[], gymnasium.Env]) -> None:
    _leave_signals_to_the_run(pipe)
    threading.Thread(target=_exit_after_the_run, daemon=True).start()
    os.dup2(2, 1)  # stdout is for the command's results
    server, request = Server(), ("make", make)
    with contextlib.suppress(EOFError, OSError):
        while request is not None:
            answer = server.answer(*request)
            try:
                pipe.send(answer)
            except Exception as error:  # such as an `info` that cannot be pickled
                pipe.send((False, describe(error)))
            request = pipe.recv()
    server.close()


def _stop(pipe: Connection, process: Any) -> None:
    with contextlib.suppress(OSError):
        pipe.send(None)
    pipe.close()
    process.join(timeout=5)
    process.kill()
    process.join()


class SubprocessEnv(RemoteEnv):
    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        context = multiprocessing.get_context("spawn")  # forking after threads start is unsafe
        self._pipe, theirs = context.Pipe()
        # A daemon could start no process of its own. `_stop` ends this one at exit.
        process = context.Process(target=_serve, args=(theirs, CloudpickleWrapper(make)))
        process.start()
        theirs.close()
        ends = self._pipe, process
        self._close = multiprocessing.util.Finalize(self, _stop, ends, exitpriority=0)

    def _not_made(self, cause: str) -> str:
        guard = (
            " A script that uses subprocess_envs must start its run under "
            "`if __name__ == '__main__':`."
        )
        return f"Cannot make the environment in a subprocess: {cause}{guard * (cause == _DIED)}"

    def _send(self, method: str, argument: Any) -> None:
        with contextlib.suppress(OSError):  # a dead process shows when its answer is read
            self._pipe.send((method, argument))

    def _receive(self) -> Answer:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return False, _DIED

    def close(self) -> None:
        self._close()
