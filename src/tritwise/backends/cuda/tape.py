"""Repeats a call that is made of allocations and launches, on operands of the same form.

Choosing kernels and laying out their arguments takes the host longer than most products take the GPU. A
repeat chooses nothing, has one allocation for all temporaries, and passes plain addresses.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritwise.backends.base import Replay
from tritwise.backends.cuda.gpu import MAX_REMEMBERED, Gpu, Launch

ALIGNMENT = 512  # that of PyTorch's own allocations
Tensors = Sequence[Tensor | None]
Slot = tuple[int, int | None, int]  # argument, place in it if it is a tuple, address


class Tape(NamedTuple):
    """The addresses are those of the operands, then of the results, then of the temporaries."""

    gpu: Gpu
    launches: list[tuple[Launch, list[Slot]]]
    results: list[tuple[torch.Size, torch.dtype] | None]
    offsets: list[int]  # of the temporaries, and of their end

    def play(self, *operands: int) -> Any:
        """Returns the results."""
        gpu, launches, forms, offsets = self
        device, addresses, results = gpu.device, list(operands), None
        if torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return self.play(*operands)
        if forms:
            results = [form and torch.empty(form[0], dtype=form[1], device=device) for form in forms]
            addresses += _addresses(results)
        if offsets[-1]:
            start = (_temporaries := torch.empty(offsets[-1], dtype=torch.uint8, device=device)).data_ptr()
            addresses += [start + offset for offset in offsets]
        stream = gpu.stream()
        for launch, slots in launches:
            arguments = list(launch.arguments)
            for index, place, address in slots:
                old, new = arguments[index], addresses[address]
                arguments[index] = new if place is None else (*old[:place], new, *old[place + 1 :])
            launch.start(stream, arguments)
        return results


class _Recorder:
    """Stands in for a `Gpu`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.allocated: list[Tensor] = []
        self.launches: list[Launch] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gpu, name)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.allocated.append(self.gpu.empty(*shape, dtype=dtype))
        return self.allocated[-1]

    def launch(self, *arguments: Any, **options: Any) -> Launch:
        self.launches.append(self.gpu.launch(*arguments, **options))
        return self.launches[-1]


_tapes: dict[Hashable, Tape | None] = {}


def repeat(
    gpu: Gpu, settings: Hashable, operands: Tensors, call: Callable[[Any], Any], constant: Tensors = ()
) -> tuple[Any, Tape | None]:
    """What call(gpu) returns, which is None or tensors that it has allocated; and its tape.

    What it does may depend only on `settings` and the form of the operands. `constant` are arrays that
    `settings` implies. A call that launches on any other memory, such as a copy, is made anew each time.
    """
    addresses = _addresses(operands)
    forms = [None if each is None else (each.shape, each.stride(), each.dtype) for each in operands]
    key = gpu, settings, *forms, *[address % 16 for address in addresses]
    if tape := _tapes.get(key):
        return tape.play(*addresses), tape
    if key in _tapes or len(set(addresses) - {0}) < len(addresses) - addresses.count(0):
        return call(gpu), None
    if len(_tapes) >= MAX_REMEMBERED:
        _tapes.clear()
    recorder = _Recorder(gpu)
    try:
        results = call(recorder)
        tape = _tapes[key] = _tape(recorder, operands, results or (), _addresses(constant))
    finally:  # the cache of tiles keeps the recorder
        recorder.allocated, recorder.launches = [], []
    return results, tape


def replay(
    gpu: Gpu, settings: Hashable, operands: Tensors, call: Callable[[Any], Any], constant: Tensors = ()
) -> Replay | None:
    """`repeat` for a public kernel. The operands are x, out, bias and weights."""
    _, tape = repeat(gpu, settings, operands, call, constant)
    return None if tape is None else tape.play


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def _tape(recorder: _Recorder, operands: Tensors, results: Tensors, constant: list[int]) -> Tape | None:
    """None if a launch used a tensor that came from elsewhere, or was not a real one."""
    temporaries = [each for each in recorder.allocated if not any(each is result for result in results)]
    addresses, offsets = _addresses([*operands, *results, *temporaries]), [0]
    for each in temporaries:
        offsets.append(offsets[-1] + each.nbytes + -each.nbytes % ALIGNMENT)
    launches = [launch and _template(launch, addresses, constant) for launch in recorder.launches]
    forms = [None if each is None else (each.shape, each.dtype) for each in results]
    known = [each for each in launches if each]
    return Tape(recorder.gpu, known, forms, offsets) if 0 < len(known) == len(launches) else None


def _template(
    launch: Launch, addresses: Sequence[int], constant: list[int]
) -> tuple[Launch, list[Slot]] | None:
    """The launch with addresses for its tensors, so that it keeps none alive; None if one is unknown."""
    slots: list[Slot] = []

    def plain(value: Any, index: int, place: int | None = None) -> Any:
        if isinstance(value, tuple):
            return tuple(plain(each, index, position) for position, each in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        if value.data_ptr() not in constant:
            slots.append((index, place, addresses.index(value.data_ptr())))
        return value.data_ptr()

    try:
        arguments = tuple(plain(value, index) for index, value in enumerate(launch.arguments))
    except ValueError:
        return None
    return launch._replace(arguments=arguments), slots
