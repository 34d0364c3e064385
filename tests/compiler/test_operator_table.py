"""Every operator in PyTorch's own table of samples gives torch's results, or is refused."""

import collections

import pytest
import torch

from rl_training.compiler.errors import UnsupportedError
from rl_training.compiler.rules import RULES
from tests.compiler import operator_samples
from tests.compiler.compiling import check

SHARES = 64  # the table takes seconds to import, so it is not read while tests are collected
DTYPES = (torch.float32, torch.int64, torch.bool, torch.float64, torch.uint8, torch.int32)
MOST_SAMPLES = collections.defaultdict(lambda: 7, {torch.float32: 40})
MOST_REFUSALS = 15  # in a row from the start, after which an operator counts as not covered


def outcomes(op, dtype):
    found = collections.Counter()
    for number, sample, form in operator_samples.cases(op, dtype, MOST_SAMPLES[dtype]):
        try:
            found["equal"] += operator_samples.compare(operator_samples.Case(op, sample, form))
        except UnsupportedError:
            found["refused"] += 1
        except Exception as error:
            raise AssertionError(f"{op.name}, {dtype}, {form}, sample {number}: {error}") from error
        if found["refused"] == MOST_REFUSALS and not found["equal"]:
            break
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", range(SHARES))
def test_a_share_of_the_table(share):
    compiled = []
    for position, op in enumerate(operator_samples.table().values()):
        for turn, dtype in enumerate(DTYPES):
            if (position + 5 * turn) % SHARES == share and dtype in op.supported_dtypes("cpu"):
                found = outcomes(op, dtype)
                compiled += [found["equal"] > found["refused"]] * bool(found.total())
                has_a_rule = op.name.removeprefix("nn.functional.") in RULES
                if has_a_rule and dtype == torch.float32 and not op.variant_test_name:
                    assert found["equal"], f"{op.name} has a rule, but every sample is refused"
    assert len(compiled) > 15
    assert sum(compiled) > len(compiled) / 3


def on_lists(x, y):
    xs, ys = [x.clone(), y[0].clone()], [y, x[1]]
    results = [*torch._foreach_norm(xs, 3), *torch._foreach_lerp(xs, ys, [one.cos() for one in ys])]
    for name in ("add", "sub", "mul", "div"):
        for other in (ys, 3, [2.0, -0.5]):
            results += getattr(torch, f"_foreach_{name}")(xs, other)
            getattr(torch, f"_foreach_{name}_")(xs, other)
    torch._foreach_add_(xs, y[0, 0], alpha=2)
    results += [one.clone() for one in xs]
    torch._foreach_copy_(xs, ys)
    return *results, *xs


def test_operators_on_lists_which_the_table_lacks():
    torch.manual_seed(0)
    check(on_lists, torch.randn(5, 3), torch.rand(5, 3) + 1)
