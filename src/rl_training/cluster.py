"""Joining a Ray cluster, and finding the user's modules that its nodes will need."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import ray
from rich.console import Console

from rl_training.errors import InputError, describe

_WATCH_SECONDS = 1.0

_log = logging.getLogger(__name__)


def connect(address: str) -> None:
    advice = "Start one with `ray start --head`, and pass the HOST:PORT that it prints."
    if address != "auto":
        match = re.fullmatch(r"(?:ray://)?\[?([\w.:-]+?)\]?:(\d{1,5})", address)
        if match is None or int(match[2]) > 65535:
            raise InputError(f"--ray: {address!r} is not the address of a cluster. {advice}")
        try:  # Ray itself would keep trying for minutes
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        except OSError as error:
            raise InputError(f"--ray: nothing answers at {address} ({error}). {advice}") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"--ray: cannot join {address}. {describe(error)} {advice}") from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own exits with another status
    if not address.startswith("ray://"):  # such a client has no node of its own
        own = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == own)
        manager = node["NodeManagerAddress"], node["NodeManagerPort"]
        threading.Thread(target=_exit_with_node, args=(manager,), daemon=True).start()


def _exit_with_node(manager: tuple[str, int]) -> None:
    """All of a driver's calls to Ray go through its own node, and wait for ever once that is dead.

    No exception can reach every thread that waits, so the process ends as a kill would end it. The
    node is asked, and not the cluster, whose head may have died with it.
    """
    while ray.is_initialized():
        with contextlib.suppress(OSError):  # a busy machine is not a dead node
            try:
                socket.create_connection(manager, timeout=10).close()
            except ConnectionRefusedError:
                Console(stderr=True).show_cursor()  # a progress bar hides it
                _log.error(
                    "error: --ray: the Ray node on this machine (%s:%d) has died, and this command "
                    "cannot reach the cluster without it. Start it again with `ray start`. Then "
                    "repeat the command, or `resume` a single run, to go on from its checkpoints.",
                    *manager,
                )
                os._exit(1)
        time.sleep(_WATCH_SECONDS)


def own_sources(root: Path) -> dict[str, Path]:
    """The files of the imported modules that were found in `root`, by their paths inside it."""
    sources = {}
    for name, module in list(sys.modules.items()):
        file, parts = getattr(module, "__dict__", {}).get("__file__"), name.split(".")
        if isinstance(file, str) and parts[0] != "rl_training":
            for inside in ("/".join(parts) + ".py", "/".join([*parts, "__init__.py"])):
                if Path(file).absolute() == root / inside:
                    sources[inside] = root / inside
    return sources
