"""The way from the `resume` command to the first step, as docs/architecture.md lists it."""

import sys
from pathlib import Path

import rl_training

PATH = ["cli/runs.py", "run/run.py", "run/loop.py", "run/collector.py"]
PACKAGE = Path(rl_training.__file__).parent


def library_files(frame):
    """Those of `frame` and its callers, the innermost first."""
    while frame is not None:
        if (file := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            yield file.relative_to(PACKAGE).as_posix()
        frame = frame.f_back


def test_resume_enters_each_file_of_its_path_once(small, cli):
    folder, entered, stack = small().learn(53).run_dir, [], []
    files = {str(PACKAGE / name) for name in PATH}

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_filename in files:
            own, caller, *_ = library_files(frame)
            if own != caller:
                entered.append(own)
            if own == PATH[-1]:
                sys.setprofile(None)
                stack.extend(dict.fromkeys(library_files(frame)))

    sys.setprofile(watch)
    try:
        assert cli("resume", "--checkpoint", folder).status == 0
    finally:
        sys.setprofile(None)
    assert entered == PATH
    assert stack[::-1] == ["cli/app.py", *PATH]  # which has only the table of commands
