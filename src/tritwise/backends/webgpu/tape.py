"""Repeats a public call's dispatches on other buffers.

Cutting operands into pieces and describing them to a shader takes longer than binding and submitting do.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from tritwise.backends.webgpu import native
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.gpu import Buffer
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.shaders import Shaders

CAPACITY = 4096


class Tapes:
    """On a tape, a dispatch has no bind group, and its windows name all buffers but its uniform by number."""

    def __init__(self, shaders: Shaders) -> None:
        self.gpu, self.scratch = shaders.gpu, shaders.scratch_buffers
        self.known: dict[Hashable, list[Dispatch] | None] = {}

    def run(
        self,
        settings: Hashable,
        operands: Sequence[WebGpuArray | None],
        call: Callable[[], Iterable[Dispatch]],
        weights: Sequence[Buffer] = (),
    ) -> None:
        """What `call` gives may depend only on `settings` and on the form of the operands."""
        buffers = [None if each is None else each.buffer for each in operands]
        forms = [None if a is None else (a.shape, a.strides, a.dtype, a.offset) for a in operands]
        key = settings, *forms, *map(buffers.index, buffers)  # which operands share a buffer matters too
        tape = self.known.get(key)
        dispatches = list(call()) if tape is None else []
        buffers += [*weights, *self.scratch.values()]  # scratch buffers keep their order, and only grow
        if tape is not None:
            with self.gpu.calling():
                dispatches = [self._bound(each, buffers) for each in tape]
        elif key not in self.known:
            if len(self.known) >= CAPACITY:
                self.known.clear()
            self.known[key] = _tape(dispatches, buffers)
        self.gpu.run(dispatches)

    def _bound(self, blank: Dispatch, buffers: list) -> Dispatch:
        uniform, *others = blank.windows
        windows = [uniform, *[(buffers[number], offset, size) for number, offset, size in others]]
        return native.bound(self.gpu.device, blank._replace(windows=windows))


def _tape(dispatches: list[Dispatch], buffers: list) -> list[Dispatch] | None:
    """None if the call made a copy, which a tape must not keep alive."""
    tape = []
    for dispatch in dispatches:
        uniform, *others = dispatch.windows
        if any(buffer not in buffers for buffer, _, _ in others):
            return None
        windows = [uniform, *[(buffers.index(buffer), offset, size) for buffer, offset, size in others]]
        tape.append(dispatch._replace(bindings=None, windows=windows))
    return tape
