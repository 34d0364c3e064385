"""A built-in learner, compiled for narrower vectors than this CPU has."""

import pytest

from rl_training.backends import fused
from tests.backends import test_equivalence as built_in
from tests.compiler.test_targets import X86, narrower


@X86
@pytest.mark.parametrize("features", ["+sse2", "+avx2,+fma"])
def test_a_learner_on_another_vector_width(features, monkeypatch):
    monkeypatch.setattr(fused, "host_target", lambda: narrower(features))
    case = "rainbow", {"n_atom": 11}, built_in.SHAPES[4]
    built_in.test_gradients_and_parameters_match_autograd(*case)
