"""Plants faults in the compiler, for its check against torch to find."""

import pytest

from rl_training.compiler import program
from rl_training.compiler.rules import RULES


@pytest.fixture
def plant(monkeypatch):
    """Replaces a rule's result with `fault(result, *arguments)`."""
    monkeypatch.setattr(program, "_programs", {})

    def replace(name, fault):
        rule = RULES[name]
        monkeypatch.setitem(RULES, name, lambda cx, *args: fault(rule(cx, *args), *args))

    return replace
