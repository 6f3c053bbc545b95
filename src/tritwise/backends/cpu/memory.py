"""Raw memory for kernels, which work on addresses."""

import ctypes

import numpy as np

ALIGNMENT = 64  # a cache line
_DATA_FIELD = object.__basicsize__  # in NumPy's C structure of an array, the data pointer comes first
_read_pointer = ctypes.c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, which alone would take a fifth of the time of a small call."""
    return _read_pointer(id(array) + _DATA_FIELD).value


class Buffer:
    """Aligned bytes. The address is valid while the buffer lives."""

    def __init__(self, nbytes: int, zeroed: bool = False) -> None:
        whole = (np.zeros if zeroed else np.empty)(nbytes + ALIGNMENT, np.uint8)
        start = -address_of(whole) % ALIGNMENT
        self.array: np.ndarray = whole[start : start + nbytes]
        self.address = address_of(whole) + start


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
