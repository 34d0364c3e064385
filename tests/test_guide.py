import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT
from tests.test_docs import blocks

GUIDE = ROOT / "docs/service.md"


def test_the_guide_takes_a_plant_from_its_fmu_to_tested_c(cli):
    shutil.copytree(ROOT / "examples/reactor", ".", dirs_exist_ok=True)
    assert blocks(GUIDE, "yaml") == [Path("reactor.yaml").read_text()]
    for line in "".join(blocks(GUIDE, "bash")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "rl-training":
            outcome = cli(*arguments)
            assert (outcome.status, "warning" in outcome.err.lower()) == (0, False), outcome.err
        else:
            program = sys.executable if program == "python" else program
            printed = subprocess.check_output([program, *arguments], text=True)
    assert int(printed.split()[0]) > 500  # kg. The thermostat makes about 485
    assert "thermostat" in Path("report.html").read_text(encoding="utf-8")
