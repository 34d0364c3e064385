"""The package is imported only inside fixtures, so that the compiler's tests load none of RL."""

import atexit
import gc
import re
import signal
import sys
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from tests import tasks  # noqa: F401 (registers its environments)
from tests.sampling import default_seed, sample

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
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="thin out the slowest sets of cases")
    parser.addoption("--sample-seed", help="repeat the sample that this seed gave")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # every xdist worker must collect the same cases
        config.option.sample_seed = config.workerinput["sample_seed"]
    elif config.option.sample and not config.option.sample_seed:
        config.option.sample_seed = default_seed(config.rootpath)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sample_seed"] = node.config.option.sample_seed


def pytest_report_header(config):
    seed = config.option.sample_seed
    return [f"sample seed: {seed}. To repeat it: make test SAMPLE_SEED={seed}"] if seed else []


def pytest_terminal_summary(terminalreporter, config):
    for line in pytest_report_header(config):
        terminalreporter.write_line(line)


def pytest_collection_modifyitems(config, items):
    """The longest test begins first, so that no worker is left waiting for it at the end."""
    if config.option.sample_seed:
        items[:], left_out = sample(items, config.option.sample_seed)
        config.hook.pytest_deselected(items=left_out)
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


def pytest_generate_tests(metafunc):
    """A test that takes `algo` or `backend` runs with each, unless it lists its own."""
    marks = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    listed = {
        x for names in marks for x in (re.split(", *", names) if type(names) is str else names)
    }
    for name in metafunc.fixturenames:
        if name in {"algo", "backend"} - listed:
            from tests.helpers import ALGORITHMS, BACKENDS

            metafunc.parametrize(name, ALGORITHMS if name == "algo" else BACKENDS)


@pytest.fixture(autouse=True)
def own_folder_and_registry(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if request.path.parent.name != "compiler":
        from rl_training.algorithms import registry

        monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))


@pytest.fixture
def small():
    """Makes a model that trains on `Drift` in a moment, with every clock on an odd interval."""
    from rl_training import ManagedAlgorithm
    from tests.helpers import has_setting, is_continuous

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
        return ManagedAlgorithm(algo=algo, **fields)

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
    from rl_training.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rl-training", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return run
