"""No value of Python's stays in a program as it was when the code was recorded."""

import array
import collections
import contextvars
import ctypes
import functools
import multiprocessing
import types
import weakref

import numpy as np
import pytest
import torch
from llvmlite import binding
from torch import distributions
from torch.nn import functional

from tests.compiler.stepping import refusal_of


def adding(term):
    return lambda self: self.kept.add_(term(self))


def late(self):
    """It is 0 in every update that is recorded, so only seeing the read itself can find it."""
    return (self.kept[0, 0] > 4.5).float()


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, flag):
        ctx.flag = flag
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.flag.tolist(), None


def in_backward(self):
    x = torch.ones((), requires_grad=True)
    return torch.autograd.grad(InNumPy.apply(x, late(self)), x)[0]


def in_a_gradient_hook(self):
    x, flag = torch.ones((), requires_grad=True), late(self)
    (y := x * 1).register_hook(lambda grad: grad * float(flag.numpy()))
    return torch.autograd.grad(y, x)[0]


READS = {
    "FloatTensor": lambda self: torch.FloatTensor([late(self)]),
    "Tensor": lambda self: torch.Tensor([[late(self)]]),
    "LongTensor": lambda self: torch.LongTensor([late(self).long()]),
    "BoolTensor": lambda self: torch.BoolTensor([late(self).bool()]),
    "new": lambda self: self.x.new([late(self)]),
    "by keyword": lambda self: torch.tensor(data=[late(self)]),
    "with a dtype": lambda self: torch.as_tensor((late(self),), dtype=torch.float32),
    "deque": lambda self: torch.tensor(collections.deque([late(self)])),
    "list of indices": lambda self: torch.eye(2)[1:, [late(self).long()]],
    "apply_": lambda self: late(self).apply_(lambda value: 2 * value),
    "storage": lambda self: late(self).untyped_storage()[3] / 63,
    "split": lambda self: len(self.x.tensor_split(late(self).long()[None])[0]),
    "backward": in_backward,
    "gradient hook": in_a_gradient_hook,
}


@pytest.mark.parametrize("name", READS)
def test_a_tensors_value_that_python_takes_is_found(name):
    refusal = refusal_of(adding(lambda self: 1 + READS[name](self)))
    assert "reads a tensor's value into Python" in refusal


def test_a_tensor_that_is_read_through_its_array_is_found():
    def update(self):
        self.built[0].copy_(late(self))
        self.kept.add_(1 + float(self.view))

    def share(self):
        self.view = self.built[1]

    def build():
        return (tensor := torch.zeros(())), tensor.numpy()

    assert "reads a tensor's value into Python" in refusal_of(update, build, share)


def stored_flag(self):
    term = 1 + 5 * getattr(self.built, "late", False)
    self.built.late = self.updates > 6
    return term


def scaled_gradient(self):
    x = torch.ones((), requires_grad=True)
    (y := x * 1).register_hook(lambda grad: grad * (self.updates / 7))
    return torch.autograd.grad(y, x)[0]


NUMBERS = {
    "stored": stored_flag,
    "axis of max": lambda self: self.x[:4].max(self.updates // 5 % 2)[0],
    "axis of std": lambda self: self.x[:4].std(self.updates // 5 % 2),
    "shift": lambda self: self.x[0].roll(self.updates % 3),
    "sections": lambda self: self.x.tensor_split(1 + self.updates % 2)[0].sum(),
    "repeats": lambda self: self.x.repeat_interleave(1 + self.updates % 2).sum(),
    "in a list": lambda self: torch.FloatTensor([self.updates % 3]),
    "as a flag": lambda self: self.x[0][self.updates > 5].sum(),
    "index": lambda self: torch.arange(5000.0)[self.updates % 5000],
    "narrow integers": lambda self: torch.tensor(250, dtype=torch.uint8) + self.updates % 50,
    "float64": lambda self: (torch.tensor(np.sqrt(self.updates + 1e9)) % 1e-3 * 1e3).float(),
    "distribution": lambda self: distributions.Normal(0, self.updates).rsample(),
    "temperature": lambda self: functional.gumbel_softmax(self.x[0], 1 / self.updates),
    "in backward": scaled_gradient,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_the_counter_is_followed(name):
    build = functools.partial(types.SimpleNamespace, late=False)
    assert refusal_of(adding(NUMBERS[name]), build) is None


class Settings(dict):
    pass


class Box:
    gain = 0


def hidden_in(decorate):
    """An object that can reach a number only through the closure of a method."""
    gain = 0

    def put(value):
        nonlocal gain
        gain = value

    method = decorate(lambda *owner: gain)
    return type("Hidden", (), {"get": method, "__call__": method})(), put


def by_item(holder):
    return holder, functools.partial(holder.__setitem__, 0)


def by_attribute(holder, name, view=lambda holder: holder):
    setattr(holder, name, 0)
    return view(holder), functools.partial(setattr, holder, name)


def in_context():
    variable = contextvars.ContextVar("gain")
    return variable, variable.set


def read_only():
    items = {0: 0}
    return types.MappingProxyType(items), by_item(items)[1]


# How to make a holder with the function that changes it, and how to read it.
HOLDERS = {
    "memoryview": (lambda: by_item(np.zeros(1).data), lambda held: held[0]),
    "array": (lambda: by_item(array.array("d", [0])), lambda held: held[0]),
    "bytearray": (lambda: by_item(bytearray(1)), lambda held: held[0]),
    "ctypes": (lambda: by_attribute(ctypes.c_int(), "value"), lambda held: held.value),
    "shared": (lambda: by_attribute(multiprocessing.RawValue("i"), "value"), lambda x: x.value),
    "dict's attribute": (lambda: by_attribute(Settings(), "gain"), lambda held: held.gain),
    "weak reference": (lambda: by_attribute(Box(), "gain", weakref.ref), lambda ref: ref().gain),
    "proxy": (lambda: by_attribute(Box(), "gain", weakref.proxy), lambda held: held.gain),
    "context": (in_context, lambda held: held.get()),
    "mapping proxy": (read_only, lambda held: held[0]),
    "property": (lambda: hidden_in(property), lambda held: held.get),
    "static method": (lambda: hidden_in(staticmethod), lambda held: held.get()),
    "special method": (lambda: hidden_in(lambda method: method), lambda held: held()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_from_outside_is_seen_wherever_the_value_is_kept(name):
    make, read = HOLDERS[name]
    held, put = make()
    update = adding(lambda self: self.x[0] * (1 + read(held)))
    assert refusal_of(update, between=lambda self: put(self.updates // 5)) is None


@pytest.mark.parametrize(
    "function", [ctypes.pythonapi.Py_IsInitialized, binding.get_process_triple]
)
def test_state_in_a_c_extension_is_not_trusted(function):
    assert "C extension" in refusal_of(adding(lambda self: bool(function())))
