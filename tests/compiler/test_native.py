"""Other vector widths, the cache of machine code, and the printed passes."""

import os
import platform
import re

import pytest
import torch
from llvmlite import binding

from rl_training.compiler.targets.llvm.loading import _machine
from rl_training.compiler.targets.target import target
from tests.compiler.compiling import check
from tests.helpers import python

_ON_ANOTHER_CPU = """
from rl_training.compiler.targets.target import target
from tests.backends import test_equivalence as built_in, test_random_graphs as graphs
built_in.test_gradients_and_parameters_match_autograd("rainbow", {"n_atom": 11}, built_in.SHAPES[4])
for seed in (0, 1):
    graphs.test_values_and_gradients_match_autograd(seed, 2)
print(target().lanes)
"""
_SUMS = """
import numpy
from rl_training.replay.priorities import Priorities
from rl_training.compiler.scalar.methods import compiled
priorities = Priorities(4, 1.0)
compiled(priorities.update, numpy.arange(3), numpy.float32([1, 2, 4]))()
print(round(priorities._tree[1, 0]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(("features", "lanes"), [("+sse2", 4), ("+avx2,+fma", 8)])
def test_another_vector_width_without_a_writable_cache(tmp_path, features, lanes):
    if lanes >= target().lanes:
        pytest.skip("this CPU has no wider vectors")
    (tmp_path / "file").touch()
    narrow = {"RL_TRAINING_CPU_NAME": "x86-64", "RL_TRAINING_CPU_FEATURES": features}
    environment = os.environ | narrow | {"RL_TRAINING_CACHE_DIR": str(tmp_path / "file")}
    result = python("-c", _ON_ANOTHER_CPU, env=environment)
    assert (result.returncode, result.stdout) == (0, f"{lanes}\n"), result.stderr


def innermost_loops(source):
    """The instructions of each loop without branches in a kernel's assembly."""
    assembly = _machine().emit_assembly(binding.parse_assembly(source))
    return [body for _, body in re.findall(r"(\.?LBB\w+):\n((?:\t.*\n)+?)\tb\.\w+\t\1\n", assembly)]


@pytest.mark.skipif(not target().neon, reason="reads Arm's instructions")
def test_neon_multiplies_by_the_lanes_of_whole_loads_in_registers(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_TRAINING_PRINT_PASSES", str(tmp_path))
    layer = torch.nn.Linear(64, 48, bias=False)
    check(
        lambda x: layer(x.tanh()).square(), torch.randn(32, 64, requires_grad=True), modules=[layer]
    )
    kernels = next(tmp_path.glob("*/7-emit.ll")).read_text().split("; tile")[1:]
    kernels = [kernel for kernel in kernels if not kernel.startswith(" {}")]  # those with tiles
    loops = [loop for kernel in kernels for loop in innermost_loops(f";{kernel}") if "fmla" in loop]
    assert len(loops) == 3  # the result, and the gradients of the weight and of the input
    for loop in loops:
        lanes = re.findall(r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\[(\d)\]", loop)
        assert (len(lanes), set(lanes)) == (loop.count("fmla"), set("0123"))
        assert len(set(re.findall(r"fmla\t(v\d+)", loop))) >= 16
        assert not re.search(r"\[sp|ld1r|dup|ld\w+\ts\d", loop)


@pytest.mark.parametrize("sizes", [(20, 12, 13), (7, 10, 23), (8, 4, 5), (3, 16, 4)], ids=str)
def test_products_whose_sides_end_within_a_vector_or_a_tile(sizes):
    samples, inputs, outputs = sizes
    layer = torch.nn.Linear(inputs, outputs)
    check(layer, torch.randn(samples, inputs, requires_grad=True), modules=[layer], threads=2)


def test_a_feature_that_the_cpu_lacks_is_refused():
    result = python("-c", _SUMS, env=os.environ | {"RL_TRAINING_CPU_FEATURES": "+avx9"})
    assert "this CPU has no avx9" in result.stderr


def test_a_cached_file_is_used_and_a_damaged_one_is_written_again(tmp_path):
    def run():
        result = python("-c", _SUMS, env=os.environ | {"RL_TRAINING_CACHE_DIR": str(tmp_path)})
        assert result.stdout == "7\n", result.stderr

    run()
    emptied, flipped = paths = list(tmp_path.glob("rl-training/kernels/*"))  # it and its caller
    whole, written = [p.read_bytes() for p in paths], [p.stat().st_mtime_ns for p in paths]
    run()
    assert [path.stat().st_mtime_ns for path in paths] == written
    emptied.write_bytes(b"")
    flipped.write_bytes(whole[1][:-9] + bytes([whole[1][-9] ^ 1]) + whole[1][-8:])
    run()
    assert [path.read_bytes() for path in paths] == whole


def test_each_pass_can_be_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_TRAINING_PRINT_PASSES", str(tmp_path))
    weight = torch.randn(3, 5)
    check(lambda x: (x @ weight).tanh(), torch.randn(20, 3))
    texts = {path.stem: path.read_text() for path in tmp_path.glob("*/*")}
    words = {"1-record": "mm", "2-lower": "Reduce", "3-pack": "tanh", "4-fuse": "Lanes"}
    words |= {"5-schedule": "stage 0", "6-memory": "n", "7-emit": "fmuladd"}
    assert texts.keys() == words.keys()
    assert all(word in texts[name] for name, word in words.items())
