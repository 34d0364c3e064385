from pathlib import Path

from rl_training.run.folder import RunFolder
from rl_training.studies.jobs import Outcome
from rl_training.studies.local import WorkerProcess
from tests.studies.test_study import BASE

# On Windows, a read that is waiting holds up all other use of its file. A DLL with a C runtime of
# its own, as SciPy's are, looks at the standard input as it loads, and so does a new process.
_USERS_MODULE = """
import subprocess, sys
import scipy.linalg
subprocess.run([sys.executable, "-c", "import sys; sys.stdin.read()"], check=True)
print("Zoë 前 read", repr(sys.stdin.read()))
"""


def test_the_users_code_has_an_empty_input_and_prints_any_text():
    Path("users.py").write_text(_USERS_MODULE, encoding="utf-8")
    config, folder = BASE | {"algo": "dqn", "env_id": "CartPole-v1"}, RunFolder(Path("run"))
    worker = WorkerProcess(config | {"total_timesteps": 10}, folder, ["users"], [str(Path.cwd())])
    try:
        assert worker.outcome.result(timeout=300) == Outcome(None, [])
    finally:
        worker._process.kill()
    assert "Zoë 前 read ''" in folder.log.read_text(encoding="utf-8")
