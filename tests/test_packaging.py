import os
import zipfile

from tests.helpers import ROOT, python


def test_the_wheel_carries_the_configs_and_finds_them(tmp_path):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    configs = (ROOT / "configs").glob("*/*.yaml")
    expected = {f"rl_training/_configs/{path.parent.name}/{path.name}" for path in configs}
    stubs = (ROOT / "src").rglob("*.pyi")  # lazy_loader reads them
    expected |= {path.relative_to(ROOT / "src").as_posix() for path in stubs}
    assert expected | {"rl_training/py.typed"} <= names
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    shown = python(
        "-m", "rl_training", "config", "c51", "CartPole-v1", cwd=tmp_path, env=environment
    )
    assert "v_max: 100" in shown.stdout
