"""Building an exported policy with each toolchain, and running it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.processes import ROOT

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
BOARD = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"]
BOARD += [ROOT / "platforms/cortex-m4/start.c"]
QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"]
TOOLCHAINS = {
    "gcc": (["gcc"], SANITIZERS, ["./program"]),
    "clang": (["clang"], SANITIZERS, ["./program"]),
    "cortex_m4": (CORTEX_M4, BOARD, [*QEMU, "-kernel", "program"]),
}


def run(*command):
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout.decode()


def built(toolchain):
    """From policy.c in the working folder. It takes rows of readings, and answers each in turn."""
    compiler, flags, start = TOOLCHAINS[toolchain]
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    run(*compiler, *STRICT, "-c", "policy.c")
    driver = Path(__file__).with_name("driver.c")
    run(*compiler, "-std=c99", "-O1", *flags, "-I.", "policy.c", driver, "-lm", "-o", "program")

    def act(rows, starts=(0,)):
        resets = np.isin(np.arange(len(rows)), starts)[:, None]
        np.hstack([resets, rows]).astype(np.float32).tofile("in.bin")
        run(*start)
        answers = np.fromfile("out.bin", np.float32).reshape(len(rows), -1)
        return answers[:, 0], answers[:, 1:]

    return act
