"""Other targets, the cache of machine code, and the printed passes."""

import functools
import os
import re

import pytest
import torch
from llvmlite import binding

from rl_training.compiler import LoadedProgram, Target, build, host_target, record
from rl_training.compiler.targets.llvm.loading import _machine, object_code
from tests.compiler import test_random_graphs
from tests.compiler.compiling import check, with_gradients
from tests.processes import python

X86 = pytest.mark.skipif(not host_target().x86, reason="names x86 CPUs")
NEON = Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
_FIRST_WORD = """
from rl_training.compiler import host_target
from rl_training.compiler.scalar import methods, twister
generator = twister.Twister(1, [])
methods.compiled(generator.fill)(5489)
print(generator.memory[0], host_target().lanes)
"""
WORD = 3499211612  # the Mersenne Twister's first, from that seed


def narrower(features):
    target = Target.of(host_target().triple, "x86-64", features)
    if target.lacking_here():
        pytest.skip("this CPU lacks those features")
    return target


def layer_with_gradients(samples=32):
    """A function that writes a layer's result and both gradients, and the tensors it writes."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 48, bias=False)
    x = torch.randn(samples, 64, requires_grad=True)
    results = [torch.zeros(samples, 48), torch.zeros_like(x), torch.zeros_like(layer.weight)]

    def function():
        found = with_gradients(lambda x: layer(x.tanh()).square(), [x], [layer.weight])
        for place, value in zip(results, found, strict=True):
            place.copy_(value)

    return function, [(x, 0)], results


def sources(program):
    return list(dict.fromkeys(call.source for task in program.code.tasks for call in task))


@X86
@pytest.mark.parametrize(("features", "lanes"), [("+sse2", 4), ("+avx2,+fma", 8)])
def test_two_targets_run_side_by_side(features, lanes):
    function, axes, results = layer_with_gradients(samples=37)
    recording, targets = record(function), (host_target(), narrower(features))
    programs = [build(recording, target, 2, axes) for target in targets]
    loaded = [LoadedProgram(program, recording.inputs()) for program in programs]
    function()
    expected = [x.clone() for x in results]
    for program, width in zip(loaded, (host_target().lanes, lanes), strict=True):
        products = re.findall(
            r"call <(\d+) x float> @llvm.fmuladd", "".join(sources(program.program))
        )
        assert set(products) == {str(width)}
        torch._foreach_zero_(results)
        program.run()
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@X86
@pytest.mark.parametrize("features", ["+sse2", "+avx2,+fma"])
def test_random_graphs_on_another_vector_width(features, monkeypatch):
    narrow = functools.partial(check, target=narrower(features))
    monkeypatch.setattr(test_random_graphs, "check", narrow)
    for seed in (0, 1):
        test_random_graphs.test_values_and_gradients_match_autograd(seed, 2)


@X86
def test_an_arm_object_is_emitted_here_but_not_loaded():
    function, axes, _ = layer_with_gradients()
    recording = record(function)
    program = build(recording, NEON, 1, axes)
    for source in sources(program):
        code = object_code(source, NEON)
        assert (code[:4], code[18]) == (b"\x7fELF", 183)  # the number that ELF gives AArch64
    with pytest.raises(ValueError, match="cannot run the program, as it has no aarch64"):
        LoadedProgram(program, recording.inputs())


def innermost_loops(source):
    """The instructions of each loop without branches in a kernel's assembly."""
    assembly = _machine(NEON).emit_assembly(binding.parse_assembly(source))
    return [body for _, body in re.findall(r"(\.?LBB\w+):\n((?:\t.*\n)+?)\tb\.\w+\t\1\n", assembly)]


def test_neon_multiplies_by_the_lanes_of_whole_loads_in_registers():
    function, axes, _ = layer_with_gradients()
    kernels = sources(build(record(function), NEON, 1, axes))
    kernels = [
        kernel for kernel in kernels if not kernel.startswith("; tile {}")
    ]  # those with tiles
    loops = [loop for kernel in kernels for loop in innermost_loops(kernel) if "fmla" in loop]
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


@X86
def test_the_environment_chooses_the_cpu_and_the_cache_need_not_be_writable(tmp_path):
    (tmp_path / "file").touch()
    narrow = {"RL_TRAINING_CPU_NAME": "x86-64", "RL_TRAINING_CPU_FEATURES": "+sse2"}
    result = python(
        "-c", _FIRST_WORD, env=os.environ | narrow | {"RL_TRAINING_CACHE_DIR": f"{tmp_path}/file"}
    )
    assert result.stdout == f"{WORD} 4\n", result.stderr


def test_a_feature_that_the_cpu_lacks_is_refused():
    result = python("-c", _FIRST_WORD, env=os.environ | {"RL_TRAINING_CPU_FEATURES": "+avx9"})
    assert "this CPU has no avx9" in result.stderr


def test_a_cached_file_is_used_and_a_damaged_one_is_written_again(tmp_path):
    def run():
        result = python(
            "-c", _FIRST_WORD, env=os.environ | {"RL_TRAINING_CACHE_DIR": str(tmp_path)}
        )
        assert result.stdout.startswith(f"{WORD} "), result.stderr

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
