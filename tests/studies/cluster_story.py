"""Commands on a Ray cluster that loses nodes, drivers and actors.

test_cluster.py runs each story in a network namespace of its own.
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


def wait_for_a_dead_node(cluster):
    """Until Ray marks a lost node dead, a new driver may join it."""
    wait_until(lambda: not all(node["Alive"] for node in cluster.global_state.node_table()))


def losses(cluster):
    """A study on two nodes loses one and then its driver, and a run loses an actor."""
    assert command("train", "dqn", "CartPole-v1", "--seeds=0", "--ray=127.0.0.1:9").wait() == 2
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
    wait_for_a_dead_node(cluster)

    Path("gate").touch()
    assert command(*study).wait() == 0
    single = command("train", "--config", "fragile.json", "--run-dir=single", *on_ray)
    assert command("tune", "--config", "search.json", *on_ray).wait() == 0
    assert single.wait() == 0


def own_node(cluster):
    """A study and a single run lose the node that their drivers have joined."""
    head = add_node(cluster, "head")
    train = ["train", "--config", "run.json", "--ray", cluster.address]
    commands = [*train, "--seeds=0", "--run-dir=study"], [*train, "--run-dir=single"]
    drivers = [command(*each) for each in commands]
    wait_until(lambda: len(waiting()) == 2 and saved_step(0) == 80)
    head.kill_raylet()
    assert [driver.wait(60) for driver in drivers] == [1, 1]

    add_node(cluster, "second")
    wait_for_a_dead_node(cluster)
    Path("gate").touch()
    drivers = [command(*each) for each in commands]
    assert [driver.wait() for driver in drivers] == [0, 0]


def main(story):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    cluster = Cluster()
    try:
        story(cluster)
    finally:
        Path("gate").touch()
        cluster.shutdown()


if __name__ == "__main__":
    main({"losses": losses, "own_node": own_node}[sys.argv[1]])
