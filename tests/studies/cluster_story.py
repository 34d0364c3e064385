"""A study on two Ray nodes, which loses a node and then its driver, and a run that loses an actor.

test_cluster.py runs this in a network namespace of its own.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

from rl_training.storage.file import read_checkpoint
from tests.helpers import wait_until

SET_FLAGS, UP = 0x8914, 1


def command(*arguments):
    with Path("driver.log").open("ab") as log:
        return subprocess.Popen([sys.executable, "-m", "rl_training", *arguments], stderr=log)


def waiting():
    return sorted(path.read_text() for path in Path().glob("waiting-*"))


def saved_step(seed):
    path = Path(f"study/seed{seed}/checkpoints/latest.safetensors")
    return path.exists() and read_checkpoint(path).tree["agent"]["core"]["total_steps"]


def add_node(cluster, name):
    os.environ["TEST_NODE"] = name
    return cluster.add_node(num_cpus=1, object_store_memory=80 * 2**20, include_dashboard=False)


def main():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    assert command("train", "dqn", "CartPole-v1", "--seeds=0", "--ray=127.0.0.1:9").wait() == 2

    cluster = Cluster()
    try:
        add_node(cluster, "head")
        on_ray = ["--ray", cluster.address]
        study = ["train", "--config", "run.json", "--seeds=0,1", "--run-dir=study", *on_ray]
        driver = command(*study, "--workers=2")
        wait_until(waiting)  # a driver joins any node on its machine, and cannot outlive that one
        second = add_node(cluster, "second")
        wait_until(lambda: waiting() == ["head", "second"])
        wait_until(lambda: saved_step(0) == saved_step(1) == 80)

        cluster.remove_node(second, allow_graceful=False)
        add_node(cluster, "third")
        wait_until(lambda: "third" in waiting())
        driver.kill()
        driver.wait()
        # Until Ray marks the lost node dead, a new driver may join it.
        wait_until(lambda: not all(node["Alive"] for node in cluster.global_state.node_table()))

        Path("gate").touch()
        assert command(*study).wait() == 0
        single = command("train", "--config", "fragile.json", "--run-dir=single", *on_ray)
        assert command("tune", "--config", "search.json", *on_ray).wait() == 0
        assert single.wait() == 0
    finally:
        Path("gate").touch()
        cluster.shutdown()


if __name__ == "__main__":
    main()
