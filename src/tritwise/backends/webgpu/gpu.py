"""One open WebGPU device: its buffers and its queue, with failures turned into DeviceError."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import wgpu

from tritwise.backends.webgpu import native
from tritwise.backends.webgpu.adapter import Adapter
from tritwise.backends.webgpu.native import Dispatch
from tritwise.errors import DeviceError

type Buffer = wgpu.GPUBuffer
Usage = wgpu.BufferUsage
STORAGE = Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST

DEFAULT_LIMITS = {  # what every WebGPU device must offer
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
}
LARGEST_BINDING = 1 << 31  # shaders address elements with i32
TRANSFER_BYTES = 32 << 20  # uploads and downloads are staged in pieces of this size
SPARES, LARGEST_SPARE = 3, 256 << 20  # buffers of dropped results that are kept for the next
SUBMISSIONS_AHEAD = 256  # each holds on to its buffers until it has run


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Gpu:
    def __init__(
        self, adapter: Adapter, limits: Mapping[str, int] | None = None, subgroups: bool = True
    ) -> None:
        """`limits` lowers some of the adapter's own, and `subgroups=False` leaves that feature off."""
        self.adapter = adapter
        self.subgroups = subgroups and "subgroup" in adapter.handle.features
        try:
            self.device: Any = adapter.handle.request_device_sync(
                required_features=["subgroup"] if self.subgroups else [],
                required_limits=dict(limits or {}),
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"Cannot open {adapter}: {_reason(error)}. Try another device.") from error
        granted = self.device.limits
        self.buffer_limit = granted["max-buffer-size"] // 16 * 16
        binding_limit = min(granted["max-storage-buffer-binding-size"], self.buffer_limit, LARGEST_BINDING)
        self.binding_limit = binding_limit // 256 * 256
        self.grid_limit = granted["max-compute-workgroups-per-dimension"]
        self.shared_limit = granted["max-compute-workgroup-storage-size"]
        self.thread_limit = granted["max-compute-invocations-per-workgroup"]
        self._lock = threading.RLock()
        self._helper = ThreadPoolExecutor(1, "tritwise-webgpu")
        self._awaited = 0
        self._staging: dict[int, Buffer] = {}
        self._spares: deque[Buffer] = deque(maxlen=SPARES)
        self._recording: list[Dispatch] | None = None

    @contextmanager
    def calling(self, allocating: int = 0) -> Iterator[None]:
        """Wraps every use of the device. Errors that mean a mistake of ours pass unchanged."""
        try:
            with self._lock:
                yield
        except wgpu.GPUError as error:
            if "lost" in _reason(error):
                raise DeviceError(
                    f"{self.adapter} was lost: its driver reset or removed it. Restart the program."
                ) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in _reason(error).lower():
                raise DeviceError(
                    f"{self.adapter} has too little memory"
                    + (f" for another {allocating:,} bytes" if allocating else "")
                    + ". Use a smaller model or context, or device='cpu'."
                ) from error
            raise

    def allocate(self, nbytes: int, usage: int = STORAGE) -> Buffer:
        """A buffer of zeros, padded to whole vectors."""
        if nbytes > TRANSFER_BYTES:
            self._spares.clear()
        return self._create(nbytes, usage)

    def borrow(self, nbytes: int) -> Buffer:
        """A buffer for a result, holding anything. A large new one takes far longer than a kernel does."""
        if nbytes > LARGEST_SPARE:
            return self.allocate(nbytes)
        size = round_up(max(nbytes, 1), 16)
        with suppress(IndexError):  # loans end at any moment, in any thread
            for _ in range(len(self._spares)):
                if (spare := self._spares.popleft()).size == size:
                    return native.Loan(spare, self._spares)
                self._spares.append(spare)
        return native.Loan(self._create(nbytes, STORAGE), self._spares)

    def _create(self, nbytes: int, usage: int) -> Buffer:
        if nbytes > self.buffer_limit:
            raise DeviceError(
                f"{nbytes:,} bytes exceed the largest buffer of {self.adapter}, {self.buffer_limit:,}. "
                f"Work on a part at a time."
            )
        with self.calling(nbytes):
            return self.device.create_buffer(size=round_up(max(nbytes, 1), 16), usage=usage)

    def write(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        """Queue a write of contiguous `data`. One that ends inside a word zeroes the rest of that word."""
        raw = data.reshape(-1).view(np.uint8)
        with self.calling(len(raw)):
            for start in range(0, len(raw), TRANSFER_BYTES):
                piece = raw[start : start + TRANSFER_BYTES]
                if len(piece) % 4:
                    piece = np.pad(piece, (0, -len(piece) % 4))
                self.device.queue.write_buffer(buffer, offset + start, piece)
                if len(piece) > TRANSFER_BYTES // 32:  # or wgpu would keep a staged copy of it all
                    self.synchronize()

    def upload(self, data: np.ndarray) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self.write(buffer, np.ascontiguousarray(data))
        return buffer

    def download(self, buffer: Buffer, offset: int = 0, nbytes: int | None = None) -> np.ndarray:
        """Bytes of a buffer, from an offset that is a multiple of 4."""
        raw = np.empty(buffer.size - offset if nbytes is None else nbytes, np.uint8)
        step = min(TRANSFER_BYTES, self.buffer_limit)
        for start in range(0, len(raw), step):
            piece = raw[start : start + step]
            self.submit([], [(buffer, offset + start, round_up(len(piece), 4))])(piece)
        return raw

    def encode(self, dispatches: Iterable[Dispatch]) -> Any:
        """Commands that can be submitted once."""
        with self.calling():
            return native.encoder_of(self.device, dispatches).finish()

    def encode_ahead(self, dispatches: Iterable[Dispatch]) -> Callable[[], Any]:
        """The same, from the call returned. Half of the work needs no GIL, and goes to another thread."""
        with self.calling():
            finish = native.encoder_of(self.device, dispatches).finish
        with suppress(RuntimeError):  # no work can be handed over once the main thread has ended
            finish = self._helper.submit(finish).result

        def commands() -> Any:
            with self.calling():
                return finish()

        return commands

    def submit(
        self, commands: list[Any], reads: Sequence[tuple[Buffer, int, int]] = ()
    ) -> Callable[[np.ndarray], None]:
        """Start `commands`. The call returned waits, and fills its bytes from the ranges in `reads`."""
        with self.calling():
            size = round_up(sum(nbytes for _, _, nbytes in reads), 16)
            staging = self._staging.pop(size, None)
            if reads and staging is None:
                staging = self.allocate(size, Usage.MAP_READ | Usage.COPY_DST)
            # Finishing an encoder reports a lost device, where submitting to one would abort the process.
            encoder, end = native.new_encoder(self.device), 0
            for buffer, offset, nbytes in reads:
                encoder.copy_buffer_to_buffer(buffer, offset, staging, end, nbytes)
                end += nbytes
            submission = native.submit(self.device, [*commands, encoder.finish()])
            if submission > self._awaited + SUBMISSIONS_AHEAD:
                self._awaited = submission - SUBMISSIONS_AHEAD // 2
                native.wait(self.device, self._awaited)

        def collect(into: np.ndarray) -> None:
            with self.calling():
                if staging is None:
                    native.wait(self.device, submission)
                else:
                    native.read(self.device, staging, submission, into)
                    self._staging = {size: staging}  # the next step of a loop wants the same again

        return collect

    def run(self, dispatches: Iterable[Dispatch]) -> None:
        listed = list(dispatches)
        if self._recording is None:
            self.submit([self.encode(listed)])
        else:
            self._recording += listed

    def copy(self, moves: Iterable[tuple[Buffer, int, Buffer, int, int]]) -> None:
        """Each move is a source and its offset, a destination and its offset, and a number of bytes."""
        with self.calling():
            encoder = native.new_encoder(self.device)
            for move in moves:
                encoder.copy_buffer_to_buffer(*move)
            self.submit([encoder.finish()])

    def synchronize(self) -> None:
        self.submit([])(np.empty(0, np.uint8))

    @contextmanager
    def recording(self) -> Iterator[list[Dispatch]]:
        """Collect what kernels would run, so that a benchmark can replay it without Python's share."""
        self._recording = []
        try:
            yield self._recording
        finally:
            self._recording = None


def _reason(error: Exception) -> str:
    return str(getattr(error, "message", error)).strip().splitlines()[-1].strip()
