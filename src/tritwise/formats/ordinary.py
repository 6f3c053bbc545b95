"""Readers for ggml's 4- to 8-bit types, in which ternary models keep their embeddings and heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tritwise.coded import CodedMatrix
from tritwise.formats.orders import Planes, compact, pieces, records, spread
from tritwise.formats.record import Format, Shape

IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, kw_only=True)
class Ordinary(Format):
    block: int
    block_bytes: int
    bits: int
    zero: int
    has_minimums: bool = False
    # Takes bytes [blocks, block_bytes], and fills codes, scales and any minimums, each [blocks, ...].
    read: Callable[..., None]

    @property
    def multiple(self) -> int:
        return self.block

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * shape[1] // self.block * self.block_bytes

    def decoded_bytes(self, weights: int) -> int:
        assert isinstance(self.group, int)
        per_group = (1 + self.has_minimums) * np.dtype(self.scale_type).itemsize
        return weights * self.bits // 8 + weights // self.group * per_group

    def unpack(self, data: np.ndarray, shape: Shape) -> CodedMatrix:
        assert isinstance(self.group, int)
        blocks = data.reshape(-1, self.block_bytes)
        arrays = [np.empty((len(blocks), self.block * self.bits // 8), np.uint8)]
        for _ in range(1 + self.has_minimums):
            arrays.append(np.empty((len(blocks), self.block // self.group), self.scale_type))
        with np.errstate(invalid="ignore"):  # scales that are not finite are refused later
            for part in pieces(*blocks.shape):
                self.read(blocks[part], *(array[part] for array in arrays))
        codes, scales, *minimums = (array.reshape(shape[0], -1) for array in arrays)
        matrix = CodedMatrix(codes, scales, shape[1], self.bits, self.zero, self.group)
        return replace(matrix, minimums=minimums[0]) if minimums else matrix


def _half(blocks: np.ndarray, offset: int) -> np.ndarray:
    return blocks[:, offset : offset + 2].view("<f2")


def read_q8_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    scales[:] = _half(blocks, 0)
    records(codes)[:] = records(blocks[:, 2:])
    codes ^= 128


def read_q4_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    scales[:] = _half(blocks, 0)
    Planes(16, bits=4).read(blocks[:, 2:], codes)


def read_iq4_nl(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    scales[:] = _half(blocks, 0)
    levels = (np.array(IQ4_NL_LEVELS) + 128).astype("<u2")
    pairs = (levels[None, :] | levels[:, None] << 8).reshape(-1)  # both codes of a byte
    nibbles = np.empty((len(blocks), 16), np.uint8)
    Planes(16, bits=4).read(blocks[:, 2:], nibbles)
    np.take(pairs, nibbles, out=codes.view("<u2"), mode="wrap")


def read_q4_k(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> None:
    """Eight groups, each with a 6-bit multiple of the block's scale and of its minimum."""
    words = compact(blocks[:, 4:16]).view("<u4")
    for index, out in enumerate((scales, minimums)):
        first, last = words[:, index], words[:, 2] >> 4 * index
        steps = np.stack([first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)
        np.multiply(steps.view(np.uint8), _half(blocks, 2 * index).astype(np.float32), out=out)
    Planes(32, bits=4).read(blocks[:, 16:], codes)


def read_q6_k(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """Low nibbles, high bit pairs, then sixteen signed multiples of the block's scale."""
    np.multiply(compact(blocks[:, 192:208]).view(np.int8), _half(blocks, 208).astype(np.float32), out=scales)
    low, high = spread(blocks[:, :128], 64, 4), spread(blocks[:, 128:192], 32, 2)
    np.bitwise_or(low.view("<u8"), high.view("<u8") << 4, out=codes.view("<u8"))
