"""Torch's functions as the recorded code calls them, before autograd.

Only here can it be seen that a value leaves a tensor without an ATen operation, and only here is
the counter still a number.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_training.compiler.trace import counter, hooks, substitutes
from rl_training.compiler.trace.picks import Picks
from rl_training.compiler.trace.sources import called_from

READS = "reads a tensor's value into Python"

_ONE_VALUE = {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"}
_ALL_VALUES = """tolist numpy __array__ __repr__ __format__ __dlpack__ __reduce_ex__ data_ptr
    storage untyped_storage apply_ map_ map2_"""
_REFUSED = dict.fromkeys(_ALL_VALUES.split(), READS)
_REFUSED["backward"] = "calls backward. Use torch.autograd.grad"
_INTEGERS = (torch.int64, torch.int32)
_TAKES_ONLY_A_FORM = re.compile(r"(.*_as|to|new.*|broadcast_tensors|atleast_.d|__set__)$")

# These take a 0-d tensor just as they take a number. To `x.max(n)`, say, only a number is an axis.
_OPERATORS = f"{counter.BINARY_OPERATORS} div"
_FUNCTIONS = """subtract multiply divide true_divide floor_divide remainder fmod xlogy eq ne lt le
    gt ge clamp clamp_min clamp_max clip lerp where fill masked_fill index_fill copy linspace normal
    gumbel_softmax broadcast_tensors foreach_add foreach_mul foreach_div getitem setitem"""
_ARITHMETIC = {side + name for name in _OPERATORS.split() for side in ("", "r", "i")}
_ARITHMETIC |= set(_FUNCTIONS.split())
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.scalar_tensor, Tensor.new_tensor)


def _lists_a_tensor(thing: Any) -> bool:
    if not isinstance(thing, Sequence) or isinstance(thing, str | bytes | range):
        return False
    return any(isinstance(item, Tensor) or _lists_a_tensor(item) for item in thing)


class Calls(TorchFunctionMode):
    """The recorder tells it what the operations within a call did."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse, self._inside = refuse, False
        self.picks = Picks()
        self.known: dict[int, Any] = {}  # storages whose one value may be read
        self.written: list[Tensor] = []
        self.literals = 0  # tensors made from Python's data
        self.dispatching = False
        self._unused: set[int] = set()  # storages of the call's integers that no operation has had
        self._dispatched = False

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For code that torch calls back, such as a `backward`. Torch switches modes off there."""
        found, self._inside = self._inside, False
        try:
            with self if found else contextlib.nullcontext():
                yield
        finally:
            self._inside = found

    def read(self, tensor: Tensor) -> Any:
        """Note that Python takes a tensor's one value. Gives it, if it is the counter."""
        known = self.known.get(hooks.storage_key(tensor))
        if known is None:
            self._refuse(READS)
        return known.fixed() if isinstance(known, counter.Symbolic) else None

    def note_operands(self, operands: Any) -> None:
        self._dispatched = True
        if self._unused:
            self._unused -= hooks.storage_keys(counter.tensors_in(operands))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.dispatching:
            return func(*args, **kwargs)
        if func is Tensor.all and called_from("torch.distributions.distribution"):
            return hooks.is_all_true(*args)  # as later releases of torch validate
        found, self._inside = self._inside, True
        try:
            for tensor in counter.tensors_in((args, kwargs)) if self.picks else ():
                self.picks.before_use(tensor)
            self.written = []
            result = self._call(func, tuple(args), kwargs)
            for tensor in list(self.written) if self.picks else ():
                self.picks.after_write(tensor)
            return result
        finally:
            self._inside, self.written = found, []

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _REFUSED:
            self._refuse(_REFUSED[name])
        elif name in _ONE_VALUE:
            self.read(args[0])
        elif name == "nanmean" and kwargs.get("out") is not None:  # torch 2.4 sums it unseen
            self._refuse("uses a form of nanmean that the compiler does not cover")
        elif name == "__set__" and func.__self__.__name__ in ("data", "grad"):
            self._refuse(f"assigns to a tensor's {func.__self__.__name__}")
        if func in _CONSTRUCTORS and args and self._is_open(args[-1]):
            like = func(*args[:-1], type(args[-1].value)(0), **kwargs)
            made = self._input(args[-1], wide=True).to(like.dtype, copy=True)
            return made.requires_grad_(like.requires_grad)
        args, kwargs = self._with_numbers(name.strip("_"), args, kwargs)
        literals = self.literals
        function = self.picks.item if name == "__getitem__" else substitutes.FUNCTIONS.get(func)
        tensors_given = counter.tensors_in((args, kwargs))
        integers = [x for x in tensors_given if x.dtype in _INTEGERS and x.numel()]
        self._unused, self._dispatched = hooks.storage_keys(integers), False
        result = (function or func)(*args, **kwargs)
        if self._unused and self._dispatched and not _TAKES_ONLY_A_FORM.match(name):
            self._refuse(READS)  # torch's C++ has read them itself, as `tensor_split` does
        if self.literals > literals and (name == "__getitem__" or function is None):
            indexed = name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple)
            given = (*args[1], *args[2:]) if indexed else (*args, *kwargs.values())
            if name != "grad" and any(map(_lists_a_tensor, given)):
                self._refuse(f"{READS}. Use torch.stack")
        return result

    def _is_open(self, number: Any) -> bool:
        return type(number) is counter.Symbolic and number.uses.open

    def _with_numbers(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The counter becomes an input where that changes nothing, and else a guard."""
        if name not in _ARITHMETIC:
            return counter.map_leaves((args, kwargs), counter.plain)
        if name in ("getitem", "setitem"):
            x, index, *value = args
            parts = index if type(index) is tuple else (index,)
            others = [part for part in parts if not isinstance(part, slice)]
            single = not value and len(others) == 1 and self._is_open(others[0])
            if not single or isinstance(others[0].value, bool | float):
                index = counter.map_leaves(index, counter.plain)
                return (x, index, *self._operands(value, [x])), kwargs
            return (x, self._operands(index, [])), kwargs
        tensors = counter.tensors_in((args, kwargs))
        if name == "broadcast_tensors":  # distributions give numbers the type of their tensors
            kind = tensors[0].dtype if tensors else torch.get_default_dtype()
            return [
                self._operands(x, tensors).to(kind) if self._is_open(x) else x for x in args
            ], {}
        return self._operands((args, kwargs), tensors, kwargs.get("dtype"))

    def _operands(self, tree: Any, tensors: list[Tensor], dtype: Any = None) -> Any:
        """A number counts for less in type promotion than a 0-d tensor, so it is cast first."""
        dtypes = [x.dtype for x in tensors]
        wide = torch.float64 in (dtype, *dtypes, torch.get_default_dtype())

        def operand(number: Any) -> Any:
            if not self._is_open(number):
                return counter.plain(number)
            tensor = self._input(number, wide)
            if tensor.dtype == torch.bool or not tensors:
                return tensor
            for x in tensors:
                if not x.ndim and x.dtype != torch.bool:
                    kind = torch.result_type(x, number.value)
                    narrower = torch.result_type(x, tensor) != kind
                    tensor = tensor.to(kind) if narrower else tensor
            return tensor

        return counter.map_leaves(tree, operand)

    def _input(self, number: counter.Symbolic, wide: bool) -> Tensor:
        tensor = number.as_input(wide)
        self.known[hooks.storage_key(tensor)] = number
        return tensor
