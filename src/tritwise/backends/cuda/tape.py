"""Repeats a call that is made of allocations and launches, on inputs of the same form.

A training layer takes the host longer than the GPU. Its repeat chooses nothing, has one allocation for all
temporaries, and passes plain addresses. `repeats.py` does the like for single launches that allocate nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritwise.backends.cuda.gpu import MAX_REMEMBERED, Gpu, Launch
from tritwise.backends.cuda.repeats import Slot, distinct, fill, template

ALIGNMENT = 512  # that of PyTorch's own allocations
Tensors = Sequence[Tensor | None]


class Tape(NamedTuple):
    """Slots count the inputs, then the outputs, then the temporaries."""

    launches: list[tuple[Launch, list[Slot]]]
    outputs: list[tuple[torch.Size, torch.dtype] | None]
    offsets: list[int]  # of the temporaries, and of their end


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


def repeat(gpu: Gpu, call: Callable[..., Tensors], inputs: Tensors, *settings: Hashable) -> Tensors:
    """call(gpu, *inputs, *settings), which may do nothing to memory but by `gpu.empty` and `gpu.launch`."""
    addresses, index = _addresses(inputs), gpu.device.index
    forms = [None if each is None else (each.shape, each.stride(), each.dtype) for each in inputs]
    key = gpu, call, settings, *forms, *[address % 16 for address in addresses]
    if (tape := _tapes.get(key)) and torch.cuda.current_device() == index:
        outputs = [form and torch.empty(form[0], dtype=form[1], device=gpu.device) for form in tape.outputs]
        addresses += _addresses(outputs)
        if tape.offsets[-1]:
            start = (_temporaries := gpu.empty(tape.offsets[-1], dtype=torch.uint8)).data_ptr()
            addresses += [start + offset for offset in tape.offsets]
        for launch, slots in tape.launches:
            launch.start(index, fill(launch, slots, addresses))
        return outputs
    if key in _tapes or not distinct(addresses):
        return call(gpu, *inputs, *settings)
    if len(_tapes) >= MAX_REMEMBERED:
        _tapes.clear()
    recorder = _Recorder(gpu)
    try:
        results = call(recorder, *inputs, *settings)
        _tapes[key] = _tape(recorder, inputs, results)
    finally:  # the cache of tiles keeps the recorder
        recorder.allocated, recorder.launches = [], []
    return results


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def _tape(recorder: _Recorder, inputs: Tensors, outputs: Tensors) -> Tape | None:
    """None if a launch used a tensor that came from elsewhere, or was not a real one."""
    temporaries = [each for each in recorder.allocated if not any(each is output for output in outputs)]
    addresses, offsets = _addresses([*inputs, *outputs, *temporaries]), [0]
    for each in temporaries:
        offsets.append(offsets[-1] + each.nbytes + -each.nbytes % ALIGNMENT)
    launches = [launch and template(launch, addresses, None) for launch in recorder.launches]
    forms = [None if each is None else (each.shape, each.dtype) for each in outputs]
    return Tape([each for each in launches if each], forms, offsets) if all(launches) else None
