"""Joining a Ray cluster, and finding the user's modules that its nodes will need."""

import logging
import os
import re
import signal
import socket
import sys
from pathlib import Path

import ray

from rl_training.errors import InputError, describe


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
