"""An environment in a process of its own, so that slow ones can step side by side."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from rl_training.errors import InputError, describe


class RemoteError(Exception):
    """What went wrong in the environment's process."""


def _serve(pipe: Connection, make: Callable[[], gymnasium.Env]) -> None:
    # A terminal or a scheduler signals every process. The run saves first, then hangs up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # stdout is for the command's results
    env = None
    with contextlib.suppress(EOFError, OSError):
        while (request := pipe.recv()) is not None:
            method, args, kwargs = request
            try:
                if env is None:
                    env = make()
                    pipe.send((True, (env.observation_space, env.action_space)))
                else:
                    pipe.send((True, getattr(env, method)(*args, **kwargs)))
            except Exception as error:
                pipe.send((False, str(error) if isinstance(error, InputError) else describe(error)))
    if env is not None:
        env.close()


def _hang_up(pipe: Connection, process: Any) -> None:
    with contextlib.suppress(OSError):
        pipe.send(None)
    pipe.close()
    process.join(timeout=5)
    process.kill()
    process.join()


class RemoteEnv(gymnasium.Env):
    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        context = multiprocessing.get_context("spawn")  # forking after threads start is unsafe
        self._pipe, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(theirs, CloudpickleWrapper(make)), daemon=True
        )
        process.start()
        theirs.close()
        self._close = multiprocessing.util.Finalize(
            self, _hang_up, (self._pipe, process), exitpriority=0
        )
        self._waiting = False
        try:
            self.observation_space, self.action_space = self._call("make")
        except RemoteError as error:
            self.close()
            raise InputError(
                f"Cannot make the environment in a subprocess: {error} A script that uses "
                "subprocess_envs must start its run under `if __name__ == '__main__':`."
            ) from None

    def _send(self, method: str, *args: Any, **kwargs: Any) -> None:
        self._waiting = True
        with contextlib.suppress(OSError):  # a dead process shows when its answer is read
            self._pipe.send((method, args, kwargs))

    def _receive(self) -> Any:
        try:
            succeeded, answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RemoteError("its process has died.") from None
        self._waiting = False
        if not succeeded:
            raise RemoteError(answer)
        return answer

    def _call(self, method: str, **kwargs: Any) -> Any:
        if self._waiting:  # a step that was begun, for an episode that has been given up
            self._receive()
        self._send(method, **kwargs)
        return self._receive()

    def begin_step(self, action: Any) -> None:
        """Start on the action that `step` is going to be called with."""
        if not self._waiting:
            self._send("step", action)

    def step(self, action: Any) -> Any:
        self.begin_step(action)
        return self._receive()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._call("reset", seed=seed)

    def close(self) -> None:
        self._close()
