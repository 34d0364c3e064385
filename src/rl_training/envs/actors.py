"""Environments in the actors of a Ray cluster."""

import atexit
import contextlib
import copy
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import ray

from rl_training.cluster import connect, own_sources
from rl_training.envs.factory import import_module
from rl_training.envs.faults import EnvironmentLost
from rl_training.envs.remote import Answer, RemoteEnv, Server
from rl_training.errors import describe

_SECONDS_TO_CLOSE = 5


class _Actor(Server):
    def __init__(self, sources: dict[str, bytes], imports: list[str]) -> None:
        super().__init__()
        self._folder, self._imports = Path(tempfile.mkdtemp(prefix="rl-training-env-")), imports
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        for name, source in sources.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(source)
        sys.path.insert(0, str(self._folder))

    def answer(self, method: str, argument: Any) -> Answer:
        if method != "make":  # arrays that have come through Ray cannot be written to
            return super().answer(method, copy.deepcopy(argument))

        def make() -> gymnasium.Env:
            for module in self._imports:
                import_module(module)
            return argument()

        return super().answer(method, make)

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _ActorEnv(RemoteEnv):
    def __init__(self, actor: Any, make: Callable[[], gymnasium.Env]) -> None:
        self._actor = actor
        self._send("make", make)

    def _not_made(self, cause: str) -> str:
        return f"Cannot make the environment on the Ray cluster: {cause}"

    def _send(self, method: str, argument: Any) -> None:
        self._answer = self._actor.answer.remote(method, argument)

    def _receive(self) -> Answer:
        try:
            return ray.get(self._answer)
        except ray.exceptions.RayActorError as error:
            cause = describe(error).partition("\n")[0]
            raise EnvironmentLost(f"the environment's Ray actor was lost: {cause}") from None
        except ray.exceptions.RayTaskError as error:
            return False, describe(error.cause)

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=_SECONDS_TO_CLOSE)
        ray.kill(self._actor)


class RayEnvs:
    """Starts an actor for each environment. The user's modules under `root` are sent along.

    Actors are spread over the nodes and reserve no core, so a cluster of any size takes them all,
    and one that has lost a node still does.
    """

    def __init__(self, address: str, imports: list[str], root: Path) -> None:
        self._imports, self._root = imports, root
        connect(address)
        self._actor: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor)

    def __call__(self, make: Callable[[], gymnasium.Env]) -> RemoteEnv:
        sources = {name: path.read_bytes() for name, path in own_sources(self._root).items()}
        return _ActorEnv(self._actor.remote(sources, self._imports), make)

    def close(self) -> None:
        ray.shutdown()
