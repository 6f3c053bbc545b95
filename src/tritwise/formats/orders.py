"""The orders in which formats lay codes into bytes, to and from the sequential order of `CodedMatrix`.

These run on every weight of a model as it loads. NumPy is fast only on long runs of wide words, so fields
are gathered by masks and multiplications, and moved about as opaque records rather than byte by byte.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tritwise.coded import pack_codes, unpack_codes

PIECE_BYTES = 1 << 18  # temporaries stay in a 1 MiB L2 cache; smaller pieces lose to NumPy's cost per call
LOW_BITS = 0x55  # the low bit of each 2-bit code


def pieces(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(1, PIECE_BYTES // item_bytes)
    return (slice(first, first + step) for first in range(0, count, step))


def records(array: np.ndarray) -> np.ndarray:
    """Bytes [..., n] as single values [...], which NumPy copies whole."""
    return array.view(f"V{array.shape[-1]}")[..., 0]


def compact(array: np.ndarray) -> np.ndarray:
    """Strided bytes [count, n] as a contiguous array."""
    return np.ascontiguousarray(records(array)).view(np.uint8).reshape(array.shape)


def plane(stored: np.ndarray, bits: int, index: int) -> np.ndarray:
    """Field `index` of each of the contiguous bytes [..., n], packed in sequence as [..., n * bits / 8]."""
    per_byte = 8 // bits
    top = 8 * (per_byte - 1)
    mask = sum(((1 << bits) - 1) << 8 * byte for byte in range(per_byte))
    gather = sum(1 << top - byte * (8 - bits) for byte in range(per_byte))
    words = stored.view(f"<u{per_byte}") & mask << bits * index
    words *= gather >> bits * index  # no two partial products meet, and the wanted ones fill the top byte
    words >>= top
    return words.astype(np.uint8)


def spread(stored: np.ndarray, width: int, bits: int) -> np.ndarray:
    """A byte per code, where byte j of each run of `width` holds the codes j, j + width, ... from bit 0."""
    runs = compact(stored).reshape(-1, width)
    codes = np.empty((len(runs), 8 // bits, width), np.uint8)
    mask = int.from_bytes(bytes([(1 << bits) - 1] * 8), "little")
    for index in range(8 // bits):
        records(codes)[:, index] = records((runs.view("<u8") >> bits * index & mask).view(np.uint8))
    return codes.reshape(len(stored), -1)


def has_code_three(codes: np.ndarray) -> bool:
    return any((codes[rows] & codes[rows] >> 1 & LOW_BITS).any() for rows in pieces(*codes.shape))


@dataclass(frozen=True)
class Order:
    """Sequential, low bits first. Both methods take bytes [blocks, n], which may be strided."""

    def read(self, stored: np.ndarray, out: np.ndarray) -> None:
        records(out)[:] = records(stored)

    def write(self, codes: np.ndarray) -> np.ndarray:
        return codes


@dataclass(frozen=True)
class ThreeIsZero(Order):
    """Sequential 2-bit codes, of which 3 means zero."""

    def read(self, stored: np.ndarray, out: np.ndarray) -> None:
        super().read(stored, out)
        out ^= (out & out >> 1 & LOW_BITS) << 1


@dataclass(frozen=True)
class Planes(Order):
    """Byte j of each run of `width` bytes holds the codes j, j + width, j + 2 width, ..."""

    width: int
    bits: int = 2
    high_first: bool = False

    @property
    def fields(self) -> range:
        return range(8 // self.bits)[:: -1 if self.high_first else 1]

    def read(self, stored: np.ndarray, out: np.ndarray) -> None:
        runs = compact(stored).reshape(-1, self.width)
        slots = records(out.reshape(len(runs), len(self.fields), -1))
        for slot, field in enumerate(self.fields):
            slots[:, slot] = records(plane(runs, self.bits, field))

    def write(self, codes: np.ndarray) -> np.ndarray:
        slots = unpack_codes(codes, self.bits).reshape(-1, len(self.fields), self.width)
        runs = np.zeros((len(slots), self.width), np.uint8)
        for slot, field in enumerate(self.fields):
            runs |= compact(slots[:, slot]) * np.uint8(1 << self.bits * field)
        return runs.reshape(len(codes), -1)


@dataclass(frozen=True)
class Base3(Order):
    """A byte is a fraction of 256 whose leading base-3 digits are codes, laid out as in `Planes`."""

    runs: tuple[tuple[int, int], ...]  # bytes, and digits in each

    def _spans(self) -> Iterator[tuple[int, slice, slice]]:
        """For each digit of each run: its number, the bytes that hold it, and the weights that it gives."""
        byte = weight = 0
        for width, digits in self.runs:
            for digit in range(digits):
                yield digit, slice(byte, byte + width), slice(weight, weight + width)
                weight += width
            byte += width

    def read(self, stored: np.ndarray, out: np.ndarray) -> None:
        fraction, digits = compact(stored), []
        for _ in range(5):
            digits.append((fraction > 85).view(np.uint8) + (fraction > 170).view(np.uint8))
            fraction = fraction * np.uint8(3)
        codes = np.empty((len(out), 4 * out.shape[1]), np.uint8)
        for digit, source, weights in self._spans():
            records(codes[:, weights])[:] = records(digits[digit][:, source])
        out[:] = plane(codes, 2, 0)

    def write(self, codes: np.ndarray) -> np.ndarray:
        trits = unpack_codes(codes, 2)
        digits = np.zeros((5, len(codes), sum(width for width, _ in self.runs)), np.uint8)
        for digit, target, weights in self._spans():
            records(digits[digit][:, target])[:] = records(trits[:, weights])
        value = digits[0]
        for following in digits[1:]:
            value = value * np.uint8(3) + following
        return ((value.astype(np.uint16) * 256 + 242) // 243).astype(np.uint8)


def to_sequence(order: Order, stored: np.ndarray, block_bytes: int) -> np.ndarray:
    """Stored blocks [count, n] as sequential codes [count, block_bytes]."""
    codes = np.empty((len(stored), block_bytes), np.uint8)
    for part in pieces(*codes.shape):
        order.read(stored[part], codes[part])
    return codes


def from_sequence(order: Order, codes: np.ndarray, stored: np.ndarray) -> None:
    blocks = np.ascontiguousarray(codes).reshape(len(stored), -1)
    for part in pieces(*blocks.shape):
        records(stored[part])[:] = records(order.write(blocks[part]))


def reshape_codes(codes: np.ndarray, columns: int, shape: tuple[int, int]) -> np.ndarray:
    """Rows of `columns` 2-bit codes, as rows of another length."""
    if columns % 4 == 0 and shape[1] % 4 == 0:
        return codes.reshape(shape[0], -1)
    return pack_codes(unpack_codes(codes, 2)[:, :columns].reshape(shape), 2)
