"""What must be as it was for a recording to hold."""

import itertools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rl_training.compiler.intrinsics import current, in_python
from rl_training.compiler.runtime.identities import Identities
from rl_training.compiler.trace import hooks, structs
from rl_training.compiler.trace.counter import Symbolic
from rl_training.compiler.trace.gradients import Grads
from rl_training.compiler.trace.recording import Recording
from rl_training.compiler.trace.slots import Slot
from rl_training.compiler.trace.state import State, tensor_form

LAYOUT = "a hook, a tensor's data, shape or requires_grad, or a new attribute"


class Conditions:
    """Modes and gradients only choose among recordings. Any other change outdates one."""

    def __init__(
        self, state: State, written: set[str], recording: Recording, counter: str, grads: Grads
    ) -> None:
        """An array may change if the code comes to it as a tensor, as it does to a learning rate,
        unless the user's code names it or the code has `written` it.
        """
        named = state.users_names | written
        found = hooks.storage_keys(state.tensors.values())
        inputs = (recording.storages[n] for key, n in recording.numbers.items() if key in found)
        starts = {one.tensor.untyped_storage().data_ptr() for one in inputs if one.external}
        self._slots = [
            slot
            for at, slot in enumerate(state.slots)
            if not (type(slot.value) is Symbolic and slot.name == counter)
            and (state.arrays.get(at) not in starts or slot.name in named)
        ]
        self.switched = [(m, m.training) for m, mode in state.modes.items() if m.training != mode]
        self.leaves = [leaf for leaf, _ in grads]
        self._grads, self._modes = grads, dict(state.modes)
        self._sized: list[Any] = [*state.namespaces, *state.hooks, *hooks.GLOBAL_HOOKS]
        tensors = (*state.tensors.values(), *itertools.chain(*grads))
        self._tensors = list({id(x): x for x in tensors if x is not None}.values())
        self._layout, self._slow_passes = self._current_layout(), 0
        self._by_value: list[Slot] = []
        self._are_untouched: Callable[[], Any] = bool

    def _hooks(self) -> list[Any]:
        each = (getattr(x, name) for x in self._tensors for name in hooks.GRADIENT_HOOKS)
        return [registered for registered in each if registered is not None]

    def _current_layout(self) -> list[Any]:
        return [
            *map(len, self._sized),
            *map(Tensor.data_ptr, self._tensors),
            *map(tensor_form, self._tensors),
            *(tuple(registered) for registered in self._hooks() if registered),
        ]

    def _quick_test(self, offsets: structs.Offsets) -> Callable[[], int]:
        """It passes while every place holds the very object that it holds now."""
        quick, self._by_value, listed = Identities(), [], set[int]()
        for tensor in self._tensors:
            grad = tensor.grad if tensor.is_leaf else None
            quick.words((tensor, grad), structs.words_of(tensor, offsets))
        for sized in self._sized:
            quick.size(sized)
        for registered in self._hooks():
            quick.members(registered, tuple(registered))
        for module, training in self._modes.items():
            quick.item(vars(module), "training", training)
        for slot in self._slots:
            value = slot.read()
            if slot.key is None and slot.owner is not None and len(value) == len(slot.owner):
                quick.members(slot.owner, value)
            elif slot.key is None and slot.read() is value:  # as a function's defaults are
                quick.result(slot.read, value)
            elif slot.key is None:
                self._by_value.append(slot)
            elif isinstance(slot.key, Tensor):  # as in an optimizer's state. Its hash is slow
                if id(slot.owner) not in listed:
                    listed.add(id(slot.owner))
                    quick.members(slot.owner.values(), tuple(slot.owner.values()))
            elif isinstance(slot.owner, dict):
                quick.item(slot.owner, slot.key, value)
            elif isinstance(slot.owner, types.CellType) and value is not None:
                quick.attribute(slot.owner, "cell_contents", value)
            else:
                quick.result(slot.read, value)
        return quick.test()

    def hold(self) -> bool:
        """It is written to be compiled."""
        if current(self._are_untouched)():
            return not (current(self._by_value) and self._has_another_value())
        return bool(self._hold_on_a_closer_look())

    @in_python
    def _has_another_value(self) -> bool:
        return any(map(Slot.changed, self._by_value))

    @in_python
    def _hold_on_a_closer_look(self) -> bool:
        if any(leaf.grad is not grad for leaf, grad in self._grads):
            return False
        if any(module.training != mode for module, mode in self._modes.items()) or self.broken():
            return False
        self._slow_passes += 1  # an equal value may take the place of another in every call
        if self._slow_passes.bit_count() == 1 and (offsets := structs.offsets()):
            self._are_untouched = self._quick_test(offsets)
        return True

    def broken(self) -> list[Slot]:
        moved = [Slot(LAYOUT, list, None)] * (self._current_layout() != self._layout)
        return [slot for slot in self._slots if slot.changed()] + moved
