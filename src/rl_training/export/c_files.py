"""The text of an exported policy's header and source file."""

import math
import re
from typing import NamedTuple

from rl_training import __version__
from rl_training.compiler.c_source import CSource, identifiers

_MOST_NAMED = 256  # entries of one part of an observation. A larger one is named by its first


class Entry(NamedTuple):
    """A number of `obs` or of `action`, or an array of them."""

    name: str
    place: int
    remark: str = ""


def entries_of(names: list[str], start: int, whole: str, shape: tuple[int, ...]) -> list[Entry]:
    if math.prod(shape) > _MOST_NAMED:
        return [Entry(whole, start, f"the first of an array of shape {shape}, in row-major order")]
    return [Entry(name, index) for index, name in enumerate(names, start)]


def comment(text: str) -> str:
    """Any text as one line that cannot end its comment, begin another or hold a trigraph."""
    text = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text) + " */"


class Interface(NamedTuple):
    prefix: str
    readings: list[Entry]
    commands: list[Entry]
    sizes: dict[str, int]  # of obs, action, mask and state
    notes: list[str]

    def _enum(self, array: str, entries: list[Entry]) -> list[str]:
        names = [re.sub(rf"^{array}(?=[.[])", "", entry.name) for entry in entries]
        lines = [f"/* The entries of {array}. */", "enum {"]
        for (name, index, remark), plain in zip(entries, identifiers(names, ["size"]), strict=True):
            constant = f"{self.prefix}_{array}_{plain}".upper()
            lines.append(
                f"    {constant} = {index}, {comment(name + f': {remark}' * bool(remark))}"
            )
        return [*lines, "};", ""]

    def _signature(self, masked: bool) -> str:
        name, mask = self.prefix + "_act" + "_masked" * masked, "const bool *allowed, " * masked
        return f"int {name}({self.prefix}_state *state, const float *obs, {mask}float *action)"

    def header(self) -> str:
        prefix, sizes, upper = self.prefix, self.sizes, self.prefix.upper()
        lines = [comment(f"A policy that rl-training {__version__} exported.")]
        lines += [*map(comment, self.notes), f"#ifndef {upper}_H", f"#define {upper}_H", ""]
        lines += ["#include <stdbool.h>", ""] * bool(sizes["mask"])
        lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
        for array in ("obs", "action", "mask"):
            lines += [f"#define {upper}_{array.upper()}_SIZE {sizes[array]}"] * bool(sizes[array])
        lines += ["", *self._enum("obs", self.readings), *self._enum("action", self.commands)]
        lines += [
            "/* What the policy remembers of an episode. Keep one for each plant. */",
            f"typedef struct {{\n    float memory[{max(sizes['state'], 1)}];\n}} {prefix}_state;",
            "",
            "/* Call this before each episode. */",
            f"void {prefix}_reset({prefix}_state *state);",
            "",
            "/* Call this once in each step. It returns 0, or 1 if a reading is NaN, infinite or",
            "   not one of its choices. Then it leaves action and state as they were. */",
            f"{self._signature(False)};",
        ]
        if sizes["mask"]:
            lines += ["", "/* The same among the allowed actions. It returns 1 if none is. */"]
            lines += [f"{self._signature(True)};"]
        return "\n".join([*lines, "", "#ifdef __cplusplus", "}", "#endif", "", "#endif", ""])

    def _act(self, code: CSource) -> list[str]:
        def loop(count: int, statement: str) -> list[str]:
            return [f"for (int32_t i = 0; i < {count}; ++i) {statement};"] * bool(count)

        state, size = self.sizes["state"], self.sizes["action"]
        body = [f"float result[{size}] = {{0}}; /* kept only if every reading is good */"]
        body += [f"float next_memory[{state}] = {{0}};"] * bool(state)
        body += ["bool bad[1] = {0};"]
        body += ["const float *const memory = state->memory;"] * ("memory" in code.arguments)
        body += [*code.body, "", *["(void)state;"] * (not state)]
        body += ["if (bad[0] || fault[0]) return 1;", *loop(size, "action[i] = result[i]")]
        body += [*loop(state, "state->memory[i] = next_memory[i]"), "return 0;"]
        lines = [self._signature(bool(self.sizes["mask"])), "{"]
        lines += [*(f"    {line}".rstrip() for line in body), "}"]
        if masks := self.sizes["mask"]:
            lines += ["", self._signature(False), "{", f"    bool allowed[{masks}];"]
            lines += [f"    {loop(masks, 'allowed[i] = true')[0]}"]
            lines += [f"    return {self.prefix}_act_masked(state, obs, allowed, action);", "}"]
        return lines

    def source(self, code: CSource, header: str) -> str:
        lines = [comment(f"See {header}. Link with -lm."), f'#include "{header}"', ""]
        lines += [f"#include <{name}.h>" for name in ("math", "stdbool", "stdint")]
        lines += [
            "",
            "#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__",
            '#error "Build this without -ffast-math, which would let a NaN reading pass."',
            "#endif",
        ]
        lines += [line for constant in code.constants for line in ("", *constant.lines())]
        lines += ["", *code.helpers, ""]
        lines += [f"void {self.prefix}_reset({self.prefix}_state *state)", "{"]
        count = max(self.sizes["state"], 1)
        lines += [f"    for (int32_t i = 0; i < {count}; ++i) state->memory[i] = 0.0f;", "}", ""]
        return "\n".join([*lines, *self._act(code), ""])
