"""Another version of rl-training to measure beside this one: a checkout, or a commit.

python -m benchmarks.baseline COMMIT    installs it ahead of `--baseline COMMIT`
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
EXTRAS = "atari,minatar,mujoco"


class Baseline(NamedTuple):
    name: str
    venv: Path
    source: Path | None = None  # goes on PYTHONPATH, if the package is not installed in `venv`


def find_baseline(path_or_commit: str) -> Baseline:
    """A checkout runs in its own `.venv` if it has one, and otherwise in this environment."""
    checkout = Path(path_or_commit).resolve()
    if (checkout / "src/rl_training").is_dir():
        venv = checkout / ".venv"
        return Baseline(
            checkout.name, venv if venv.is_dir() else Path(sys.prefix), checkout / "src"
        )
    command = ["git", "rev-parse", "--verify", "--quiet", f"{path_or_commit}^{{commit}}"]
    commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    if not commit:
        sys.exit(f"--baseline: {path_or_commit} is not a checkout of rl-training, nor a commit.")
    venv = ROOT / ".venv-bench" / commit[:7]
    if not (venv / "installed").exists():
        install(commit, venv)
    return Baseline(venv.name, venv)


def install(commit: str, venv: Path) -> None:
    """With that commit's own dependencies and constraints, which may not be this one's."""
    print(f"Installing {venv.name} into {venv}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        pip = [venv / "bin/pip", "install", "--quiet", "--constraint", "constraints.txt"]
        subprocess.run([*pip, f".[{EXTRAS}]"], cwd=folder, check=True)
    (venv / "installed").touch()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(find_baseline(sys.argv[1]).venv)
