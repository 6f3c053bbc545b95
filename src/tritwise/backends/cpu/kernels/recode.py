"""Records of 2-bit codes to and from five trits a byte, whose layout `simd/fives.py` gives."""

from typing import NamedTuple

from numba import int8, int32, uint8

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.matrix import LINE
from tritwise.backends.cpu.simd.fives import BLOCK_BYTES, HALF_LINE, LINES, MIDDLE, word_of
from tritwise.backends.cpu.simd.language import inline, read
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.cpu.simd.vector import Vec, load, store, view, where_less


class Records(NamedTuple):
    plain: int
    fives: int
    header_bytes: int
    blocks: int  # in a record


@inline
def _plane(words: int, index: int) -> Vec:
    return load(int32, words + index // 4 * LINE, PANEL) >> index % 4 * 2 & 0x03030303


@inline
def _squeeze(words: int, block: int) -> None:
    for line in range(LINES):
        four = _plane(words, 4 * line + 3)
        for i in range(3):
            four += four + four + _plane(words, 4 * line + 2 - i)
        number, fifth = view(four, int8), view(_plane(words, 4 * LINES + line), int8)
        negated = 80 - number | -128
        middle = where_less(number, 41, number, negated) + MIDDLE
        store(
            block + HALF_LINE + line * LINE,
            where_less(fifth, 1, negated, where_less(fifth, 2, middle, number)),
        )
    last = words + 7 * LINE
    store(block, load(uint8, last, HALF_LINE) >> 4 | load(uint8, last + HALF_LINE, HALF_LINE) & 0xF0)


def recode(squeezing: bool) -> Kernel:
    """A unit is a record."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Records, arguments)
        for record in range(first, end):
            plain = a.plain + record * (a.header_bytes + a.blocks * 8 * LINE)
            fives = a.fives + record * (a.header_bytes + a.blocks * BLOCK_BYTES)
            source, target = (plain, fives) if squeezing else (fives, plain)
            for at in range(0, a.header_bytes, HALF_LINE):
                store(target + at, load(uint8, source + at, HALF_LINE))
            for block in range(a.blocks):
                words, squeezed = (
                    plain + a.header_bytes + block * 8 * LINE,
                    fives + a.header_bytes + block * BLOCK_BYTES,
                )
                if squeezing:
                    _squeeze(words, squeezed)
                else:
                    for index in range(8):
                        store(words + index * LINE, word_of(squeezed, index))

    return kernel
