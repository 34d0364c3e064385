"""Products in bfloat16: their layout, their rounding, and the emulation of their instructions."""

import functools

import pytest
import torch
from torch import nn

import rl_training
from rl_training.compiler import LoadedProgram, Target, build, host_target, record
from rl_training.compiler.targets.llvm.loading import object_code
from rl_training.compiler.targets.target import PAIRS, TILES
from rl_training.errors import InputError
from tests.compiler.compiling import check, with_gradients
from tests.compiler.test_targets import sources

pytestmark = pytest.mark.filterwarnings("ignore:This CPU has no bfloat16")

HERE = host_target().in_bfloat16()
_WITHOUT = ",".join(x for x in HERE.features.split(",") if x[1:] not in (PAIRS, TILES))
_PLAIN = Target.of(HERE.triple, "x86-64" if HERE.x86 else HERE.cpu, _WITHOUT)
TARGETS = {
    "here": HERE,
    "emulated pairs": _PLAIN._replace(products=PAIRS),
    "emulated AMX": _PLAIN._replace(products=TILES, lanes=16, registers=32),
}
ALL = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Whole(torch.autograd.Function):
    """Small whole numbers both ways, which bfloat16 holds and float32 sums exactly."""

    @staticmethod
    def forward(ctx, x):
        return x.round().fmod(7)

    @staticmethod
    def backward(ctx, grad):
        return grad.round().fmod(7)


def with_whole_weights(*layers):
    for parameter in (p for layer in layers for p in layer.parameters()):
        parameter.data.random_(-2, 3)

    def function(x):
        for layer in layers:
            x = Whole.apply(layer(x))
        return x

    return function


def rounded_products(program):
    """The lines of a kernel that multiplies pairs take their halves apart, or name the unit."""
    calls = (call.source for task in program.code.tasks for call in task)
    return sum("dpbf16ps" in x or ("shl " in x and "fmuladd" in x) for x in calls)


@ALL
@pytest.mark.parametrize(
    ("batch", "sizes", "threads", "products"),
    [(64, (96, 128), 1, 3), (96, (70, 90), 3, 9), (100, (64, 96), 1, 2), (64, (95, 128), 1, 2)],
    ids=["whole tiles", "parts of tiles", "an odd batch", "an odd width"],
)
def test_each_pair_of_a_layer_is_in_its_place(target, batch, sizes, threads, products):
    layers = [nn.Linear(5, sizes[0]), nn.Linear(*sizes), nn.Linear(sizes[1], 3)]
    x = torch.randint(-3, 4, (batch, 5)).float()
    options = {"modules": layers, "threads": threads, "target": target, "tolerance": 0}
    loaded = check(with_whole_weights(*layers), x, **options)
    assert rounded_products(loaded.program) == products


@ALL
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(32, 32, 3, padding=1), (32, 4, 5)),
        (lambda: nn.Conv2d(3, 32, 8, 4), (3, 20, 16)),
        (lambda: nn.Conv1d(64, 64, 3, dilation=2, groups=2), (64, 12)),
        (lambda: nn.ConvTranspose2d(32, 8, 4, 2), (32, 3, 3)),
    ],
    ids=["padded", "three colours", "groups", "transposed"],
)
def test_each_pair_of_a_convolution_is_in_its_place(target, make, shape):
    layer, x = make(), torch.randint(-3, 4, (32, *shape)).float().requires_grad_()
    loaded = check(with_whole_weights(layer), x, modules=[layer], target=target, tolerance=0)
    assert rounded_products(loaded.program) >= 2


def rounded(x):
    return x.bfloat16().double()


def run(function, x, target, threads=1):
    results = [torch.empty_like(one) for one in function()]
    recording = record(lambda: [a.copy_(b) for a, b in zip(results, function(), strict=True)])
    LoadedProgram(build(recording, target, threads, [(x, 0)]), recording.inputs()).run()
    return results


def convolved(x, weight, grad):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = nn.functional.conv1d(x, weight)
    return y.detach(), *torch.autograd.grad(y, [x, weight], grad)


@ALL
def test_factors_are_rounded_to_nearest_and_sums_are_not(target):
    given = torch.randn(32, 32, 12), torch.randn(32, 32, 3), torch.randn(32, 32, 10)
    given[0][:, 0] = 1 + 2**-8 * torch.arange(12)  # every other one is a tie
    ours = run(lambda: convolved(*given), given[0], target)
    for found, wanted, exact in zip(
        ours, convolved(*map(rounded, given)), convolved(*given), strict=True
    ):
        torch.testing.assert_close(found.double(), wanted, atol=5e-5, rtol=0)
        assert (found - exact).abs().max() > 1e-2
    assert all(map(torch.equal, ours, run(lambda: convolved(*given), given[0], target, 3)))


def test_the_emulation_has_the_cpus_own_numbers():
    if HERE.emulates:
        pytest.skip("this CPU has no bfloat16")
    x, weight = torch.randn(32, 32, 12), torch.randn(32, 32, 3)
    x[0, 0, :5] = torch.tensor([torch.nan, torch.inf, 1e-40, 3.4e38, -0.0])
    both = HERE, _PLAIN._replace(products=HERE.products)
    ours, theirs = (run(lambda: [nn.functional.conv1d(x, weight)], x, one) for one in both)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)


def test_readings_and_last_layers_stay_in_float32():
    readings, layers = 300 + torch.randn(64, 128), [nn.Linear(128, 128) for _ in range(3)]

    @torch.no_grad()
    def function():
        first = layers[0]((readings - 1) * 2)
        second = layers[1](first.relu())
        return first, second, layers[2](second.relu())

    first, second, last = run(function, readings, HERE)
    with torch.no_grad():
        wanted = rounded(first.relu()) @ rounded(layers[1].weight).T + layers[1].bias
        torch.testing.assert_close(first, function()[0], atol=1e-3, rtol=0)
        torch.testing.assert_close(second.double(), wanted, atol=1e-3, rtol=0)
        torch.testing.assert_close(last, layers[2](second.relu()), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("cpu", "features"), [("znver5", PAIRS), ("sapphirerapids", TILES)])
def test_llvm_has_the_instructions(cpu, features):
    target = Target.of("x86_64-unknown-linux-gnu", cpu, f"+avx512f,+{PAIRS},+{features}")
    layer, x = nn.Conv1d(32, 32, 3), torch.randn(32, 32, 12, requires_grad=True)
    sums = functools.partial(with_gradients, lambda x: layer(x).tanh(), [x], [layer.weight])
    results = sums()
    recording = record(lambda: list(map(torch.Tensor.copy_, results, sums())))
    program = build(recording, target._replace(products=features), 1, [(x, 0)])
    name = {PAIRS: "x86.avx512bf16.dpbf16ps", TILES: "x86.tdpbf16ps"}[features]
    products = [source for source in sources(program) if name in source]
    assert len(products) == 3
    assert all(object_code(source, target) for source in products)


def test_compile_rounds_only_when_asked():
    layers = [nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1)]
    network, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(64, 4)
    errors = []
    for options in ({}, {"precision": "bfloat16"}):
        compiled = rl_training.compile(lambda x: network(x), **options)
        errors.append([(compiled(x) - network(x)).abs().max() for _ in range(3)][-1])
    assert errors[0] < 1e-6 < 1e-4 < errors[1] < 1e-2
    with pytest.raises(InputError, match="'half', but must be float32 or bfloat16"):
        rl_training.compile(network, precision="half")
