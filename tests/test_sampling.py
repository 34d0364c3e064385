"""The sample that `make test` runs, and the other lists that name tests."""

import collections
import datetime
import re
import subprocess
from pathlib import Path

import pytest

from tests.processes import ROOT, python
from tests.sampling import LONG, ONE_IN, default_seed, sample

Item = collections.namedtuple("Item", "path originalname name")


def cases(name, ids, file="test_any.py"):
    return [Item(Path(file), name, f"{name}[{each}]") for each in ids]


PLAIN = cases("test_plain", range(5)) + cases("test_a", ["fused"], "test_true_values.py")
ITEMS = [
    *PLAIN,
    *(case for name, one_in in ONE_IN.items() for case in cases(name, range(one_in + 1))),
    *(case for name in LONG for case in cases(name, [""])),
    *cases("test_a", [f"torch-{n}" for n in range(20)], "test_true_values.py"),
]


def test_every_case_has_its_turn_and_no_run_is_much_longer_than_another():
    seen = set()
    for seed in map(str, range(1_500)):
        run, left_out = sample(ITEMS, seed)
        assert sorted(run + left_out) == sorted(ITEMS)
        assert run[: len(PLAIN)] == PLAIN
        counts = collections.Counter(item.originalname for item in run)
        assert sum(counts[name] for name in LONG) == 1
        assert {counts[name] for name in ONE_IN} <= {1, 2}
        seen.update(run)
    assert seen == set(ITEMS)


def test_the_seed_is_the_commit_or_else_the_date(monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    first = datetime.date.today()
    assert first <= datetime.date.fromisoformat(default_seed(".")) <= datetime.date.today()
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    seeds = set()
    for message in "ab":
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", message], check=True)
        seeds |= {default_seed("."), default_seed(".")}
    assert len(seeds) == 2


def test_workers_agree_on_the_sample_and_its_printed_seed_repeats_it(tmp_path):
    Path("compiler").mkdir()  # where the fixtures import nothing, so that this is quick
    Path("compiler/test_many.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(999))\n"
        "def test_a_share_of_the_table(n): pass"
    )

    def run(*options):
        common = "-p", "tests.conftest", "-rp", "--rootdir", tmp_path, tmp_path / "compiler"
        out = python("-m", "pytest", *common, *options).stdout
        return re.findall(r"SAMPLE_SEED=(\S+)", out)[0], set(re.findall(r"PASSED .*(\[\d+)", out))

    seed, passed = run("--sample", "--sample-seed=", "--numprocesses=2")
    assert 0 < len(passed) <= 16
    assert run("--sample-seed", seed) == (seed, passed)


def test_each_name_in_the_samples_tables_is_one_test():
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    defined = collections.Counter(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    assert [name for name in [*ONE_IN, *LONG] if defined[name] != 1] == []
    assert any(ROOT.glob("tests/**/test_true_values.py"))


@pytest.mark.parametrize("platform", [path.parent.name for path in ROOT.glob("platforms/*/tests")])
def test_each_platform_lists_tests_that_exist(platform):
    for line in (ROOT / "platforms" / platform / "tests").read_text().splitlines():
        path, _, name = line.removeprefix("--deselect=").partition("[")[0].partition("::")
        assert (ROOT / path).exists(), line
        assert not name or f"def {name}(" in (ROOT / path).read_text("utf-8"), line
