"""Repeats a one-launch call on operands of the same shapes, strides, types and alignment.

For a few rows, choosing the kernel and laying out its arguments takes longer than the launch does.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tritwise.backends.cuda.gpu import MAX_REMEMBERED, Gpu, Launch

Slot = tuple[int, int | None, int]  # argument, place in it if it is a tuple, operand


class Repeats:
    def __init__(self, gpu: Gpu) -> None:
        self.index = gpu.device.index
        self.known: dict[Hashable, tuple[Launch, list[Slot]] | None] = {}

    def run(
        self,
        settings: Hashable,
        operands: tuple[torch.Tensor | None, ...],
        call: Callable[[], Launch | None],
        constant: tuple | None = None,
    ) -> None:
        """Make the `call`, or repeat its launch. `constant` is a tuple of arrays that `settings` implies."""
        addresses = [0 if each is None else each.data_ptr() for each in operands]
        forms = [None if each is None else (each.shape, each.stride(), each.dtype) for each in operands]
        key = settings, *forms, *[address % 16 for address in addresses]
        if (known := self.known.get(key)) and torch.cuda.current_device() == self.index:
            known[0].start(self.index, fill(*known, addresses))
        elif (made := call()) and key not in self.known and distinct(addresses):
            if len(self.known) >= MAX_REMEMBERED:
                self.known.clear()
            self.known[key] = template(made, addresses, constant)


def fill(launch: Launch, slots: list[Slot], addresses: Sequence[int]) -> list:
    """The arguments of a `template`, with these addresses."""
    arguments = list(launch.arguments)
    for index, place, operand in slots:
        old, new = arguments[index], addresses[operand]
        arguments[index] = new if place is None else (*old[:place], new, *old[place + 1 :])
    return arguments


def distinct(addresses: list[int]) -> bool:
    return len(set(addresses) - {0}) == len(addresses) - addresses.count(0)


def template(
    launch: Launch, addresses: Sequence[int], constant: tuple | None
) -> tuple[Launch, list[Slot]] | None:
    """The launch with addresses for its tensors, so that it keeps none alive; None if it used a temporary."""
    slots: list[Slot] = []

    def plain(value: Any, index: int, place: int | None = None) -> Any:
        if isinstance(value, tuple):
            return tuple(plain(each, index, position) for position, each in enumerate(value))
        if not isinstance(value, torch.Tensor):
            return value
        if launch.arguments[index] is not constant:
            slots.append((index, place, addresses.index(value.data_ptr())))
        return value.data_ptr()

    try:
        arguments = tuple(plain(value, index) for index, value in enumerate(launch.arguments))
    except ValueError:
        return None
    return launch._replace(arguments=arguments), slots
