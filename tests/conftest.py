import gc
import signal
import sys
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

import rl_training
from rl_training.algorithms import registry
from rl_training.cli import main
from rl_training.machine import collect_garbage_less
from tests import tasks  # noqa: F401 (registers its environments)
from tests.helpers import ALGORITHMS, BACKENDS, has_setting, is_continuous
from tests.sampling import sample

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """What has been imported by now stays, so the garbage collector need not go through it."""
    gc.freeze()
    collect_garbage_less()


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="thin out the slowest sets of cases")


def pytest_collection_modifyitems(config, items):
    """The longest test begins first, so that no worker is left waiting for it at the end."""
    if config.getoption("sample"):
        items[:], left_out = sample(items)
        config.hook.pytest_deselected(items=left_out)
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


@pytest.fixture(autouse=True)
def own_folder_and_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))


@pytest.fixture(params=ALGORITHMS)
def algo(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def small():
    """Makes a model that trains on `Drift` in a moment, with every clock on an odd interval."""

    def make(algo="dqn", algo_kwargs=None, **fields):
        kwargs = {"hidden_sizes": [9, 7], "batch_size": 8, "learning_starts": 20}
        kwargs |= {"buffer_capacity": 70, "n_step": 3, "train_frequency": 2}
        if has_setting(algo, "target_update_interval"):
            kwargs |= {"target_update_interval": 17}
        if has_setting(algo, "exploration_steps"):
            kwargs |= {"exploration_steps": 100}
        if algo == "td7":
            kwargs |= {"embedding_size": 6}
        defaults = {"total_timesteps": 120, "log_interval": 20, "eval_interval": 40}
        defaults |= {"eval_episodes": 2, "device": "cpu"}
        if "env" not in fields and "env_id" not in fields:
            defaults |= {"env_id": "Drift-v0", "env_kwargs": {"continuous": is_continuous(algo)}}
        fields = defaults | fields | {"algo_kwargs": kwargs | (algo_kwargs or {})}
        return rl_training.ManagedAlgorithm(algo=algo, **fields)

    return make


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def values(self):
        return dict(line.split("=", 1) for line in self.out.splitlines())


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rl-training", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return run
