"""Raw memory for kernels, which work on addresses."""

import ctypes
import threading

import numpy as np

from tritwise.plan import Norm, Prepare, Rotation

ALIGNMENT = 64  # a cache line
SLAB_BYTES = 256 << 20
_DATA_FIELD = object.__basicsize__  # in NumPy's C structure of an array, the data pointer comes first
_read_pointer = ctypes.c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, which alone would take a fifth of the time of a small call."""
    return _read_pointer(id(array) + _DATA_FIELD).value


class Buffer:
    """Aligned bytes. The address is valid while the buffer lives."""

    def __init__(self, nbytes: int, zeroed: bool = False, within: np.ndarray | None = None) -> None:
        whole = (np.zeros if zeroed else np.empty)(nbytes + ALIGNMENT, np.uint8) if within is None else within
        start = -address_of(whole) % ALIGNMENT
        self.array: np.ndarray = whole[start : start + nbytes]
        self.address = address_of(whole) + start


class Arena:
    """Buffers cut from large slabs, for which NumPy asks for huge pages. What is never touched is free."""

    def __init__(self) -> None:
        self._rest, self._lock = np.empty(0, np.uint8), threading.Lock()

    def take(self, nbytes: int) -> Buffer:
        needed = nbytes + ALIGNMENT
        with self._lock:
            if needed > len(self._rest):
                self._rest = np.empty(max(needed, min(SLAB_BYTES, 64 * needed)), np.uint8)
            piece, self._rest = self._rest[:needed], self._rest[needed:]
        return Buffer(nbytes, within=piece)


class Constants:
    """Keeps a plan's gains, signs and taps where kernels can read whole vectors of them."""

    def __init__(self) -> None:
        self._gains: dict[Norm, np.ndarray] = {}
        self._signs: dict[Rotation, np.ndarray] = {}
        self._floats: dict[int, np.ndarray] = {}

    def norm(self, norm: Norm | None) -> tuple[int, float]:
        """The address of the gain, or 0, and eps."""
        if norm is None:
            return 0, 0.0
        if norm not in self._gains:
            self._gains[norm] = np.concatenate([norm.gain, np.zeros(ALIGNMENT // 4)], dtype=np.float32)
        return address_of(self._gains[norm]), norm.eps

    def rotation(self, rotation: Rotation | None) -> tuple[int, int]:
        """The address of the signs over sqrt(block), or 0, and the block."""
        if rotation is None:
            return 0, 0
        if rotation not in self._signs:
            self._signs[rotation] = (rotation.signs * rotation.block**-0.5).astype(np.float32)
        return address_of(self._signs[rotation]), rotation.block

    def preparation(self, op: Prepare) -> tuple[int, float, int, int]:
        return *self.norm(op.norm), *self.rotation(op.rotation)

    def floats(self, array: np.ndarray) -> int:
        """The address of an op's array, which lives as long as the plan."""
        return address_of(self._floats.setdefault(id(array), np.ascontiguousarray(array, np.float32)))


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
