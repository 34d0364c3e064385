"""A program draws what torch draws from the same seed."""

import pytest
import torch

from rl_training.compiler import LoadedProgram, build, host_target, record
from rl_training.compiler.passes import draws
from rl_training.compiler.torch_state import seeded

WIDE = torch.float64
EXACT = {
    "uniform": lambda: [torch.rand(5), torch.rand(1300), torch.rand(9, dtype=WIDE)],
    "uniform in a range": lambda: [
        torch.empty(700, dtype=t).uniform_(-0.3, 1.7) for t in (None, WIDE)
    ],
    "integers": lambda: [torch.randint(7, (40,)), torch.randint(-5, 2**27, (40,)).int()],
    "wide integers": lambda: [torch.randint(n, (40,)) for n in (2**28 - 1, 2**28, 2**31 - 5)],
    "integers as floats": lambda: [
        torch.empty(30).random_(9),
        torch.empty(8).byte().random_(3, 200),
    ],
    "bernoulli": lambda: [
        torch.empty(4, 200, dtype=torch.bool).bernoulli_(0.3),
        torch.bernoulli(torch.ones(9) / 2),
    ],
    "permutations": lambda: [torch.randperm(n) for n in (1, 700, 0, 5)] + [torch.rand(3)],
    "strided": lambda: [torch.empty(6, 9).t().uniform_(), torch.empty(6, 9)[:, ::2].uniform_()],
    "geometric": lambda: [torch.empty(50).geometric_(0.2)],
    "nothing": lambda: [torch.rand(0, 3), torch.rand(())],
}
TO_ROUNDING = {
    "normal in blocks": lambda: [torch.randn(n) for n in (16, 2048, 21, 100)],
    "normal in pairs": lambda: [torch.randn(n) for n in (3, 32, 1, 1, 15, 4)],
    "wide normal": lambda: [torch.empty(n, dtype=WIDE).normal_(2, 3) for n in (5, 37)],
    "strided normal": lambda: [torch.empty(6, 9).t().normal_(), torch.empty(1, 20).t().normal_()],
    "exponential": lambda: [
        torch.empty(300).exponential_(2),
        torch.empty(3, dtype=WIDE).exponential_(),
    ],
    "others": lambda: [torch.empty(7).log_normal_(0.5, 0.2), torch.empty(9).cauchy_(1, 2)],
}
# Earlier releases take some draws from MKL, and other numbers of words for integers.
NATIVE = torch.__version__ >= "2.9"


def loaded(draw):
    results = [torch.empty_like(x) for x in draw()]
    recording = record(lambda: [to.copy_(x) for to, x in zip(results, draw(), strict=True)])
    return LoadedProgram(build(recording, host_target()), recording.inputs()), results


def assert_draws(program, results, draw, tolerance=0.0):
    for seed in (0, 12345, 2**32 - 1, 2**64 - 3):
        program.run(seed=seed)
        with seeded(seed):
            torch.testing.assert_close(results, draw(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EXACT | TO_ROUNDING)
def test_it_draws_what_torch_does_with_no_help_from_torch(name):
    draw = (EXACT | TO_ROUNDING)[name]
    program, results = loaded(draw)
    if NATIVE:
        assert not program.needs_python()
        program._fills = [None]  # so that asking torch would fail
    fused = "+fma" in host_target().features or host_target().neon  # as torch's sum of a product is
    exact = name in EXACT and (fused or name != "uniform in a range")
    assert_draws(program, results, draw, 0 if exact else 1e-6)


def test_with_no_seed_it_goes_on_from_the_global_generator():
    draw = TO_ROUNDING["normal in pairs"]
    program, results = loaded(draw)
    with seeded(3):
        _, expected, following = torch.randn(1), draw(), torch.rand(2)
    with seeded(3):
        torch.randn(1)
        program.run()
        torch.testing.assert_close(
            [*results, torch.rand(2)], [*expected, following], rtol=0, atol=0
        )


def assert_left_to_torch(draw):
    program, results = loaded(draw)
    assert_draws(program, results, draw)
    assert program.needs_python()


def test_a_draw_that_has_no_machine_code_is_left_to_torch():
    assert_left_to_torch(lambda: [torch.randn(20), torch.randint(2**40, (5,))])


def test_so_are_draws_that_this_torch_makes_with_other_values(monkeypatch):
    monkeypatch.setattr(draws, "_BLOCK", 8)
    assert_left_to_torch(lambda: [torch.randn(48)])


def test_or_with_another_number_of_words(monkeypatch):
    """No value shows it here."""
    monkeypatch.setattr(draws._Draws, "values", lambda self, *_: self._words(1, 3)[0] < 0)
    assert_left_to_torch(lambda: [torch.empty(1).bernoulli_(0.0)])
