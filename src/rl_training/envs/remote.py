"""An environment in another process, so that slow ones can step side by side."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
from abc import abstractmethod
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from rl_training.errors import InputError, describe

Answer = tuple[bool, Any]  # whether a call succeeded, and its result or its error


class RemoteError(Exception):
    """What went wrong in the environment's process."""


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
                return True, (self._env.observation_space, self._env.action_space)
            if method == "reset":
                return True, self._env.reset(seed=argument)
            return True, self._env.step(argument)
        except Exception as error:
            return False, str(error) if isinstance(error, InputError) else describe(error)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


class RemoteEnv(gymnasium.Env):
    """The run's side. A call can be begun early, and is then awaited by the same call in full."""

    _begun: str | None = "make"
    _failure: str  # what to say if the environment cannot be made

    @abstractmethod
    def _send(self, method: str, argument: Any) -> None: ...

    @abstractmethod
    def _receive(self) -> Answer: ...

    @functools.cached_property
    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        try:
            return self._result()
        except RemoteError as error:
            raise InputError(self._failure.format(error)) from None

    def wait_until_made(self) -> None:
        self.observation_space, self.action_space = self._spaces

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

    def begin_reset(self, seed: int | None) -> None:
        self._begin("reset", seed)

    def step(self, action: Any) -> Any:
        self.begin_step(action)
        return self._result()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.begin_reset(seed)
        return self._result()


def _serve(pipe: Connection, make: Callable[[], gymnasium.Env]) -> None:
    # A terminal or a scheduler signals every process. The run saves first, then closes the pipe.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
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
    _failure = (
        "Cannot make the environment in a subprocess: {} A script that uses "
        "subprocess_envs must start its run under `if __name__ == '__main__':`."
    )

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        context = multiprocessing.get_context("spawn")  # forking after threads start is unsafe
        self._pipe, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(theirs, CloudpickleWrapper(make)), daemon=True
        )
        process.start()
        theirs.close()
        self._close = multiprocessing.util.Finalize(
            self, _stop, (self._pipe, process), exitpriority=0
        )

    def _send(self, method: str, argument: Any) -> None:
        with contextlib.suppress(OSError):  # a dead process shows when its answer is read
            self._pipe.send((method, argument))

    def _receive(self) -> Answer:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return False, "its process has died."

    def close(self) -> None:
        self._close()
