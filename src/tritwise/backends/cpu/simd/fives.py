"""Five trits to a byte, which cuts a decoding step's memory traffic by a fifth. Needs AVX-512 VBMI.

Layout  A panel's block of 128 columns is eight words of 2-bit codes for each row, or 32 planes. Here it
        takes six and a half lines. Each byte of line i holds the same byte of word i, and as its fifth
        trit that byte of plane 24 + i. The half line comes first, and holds planes 30 and 31 of rows
        0 to 7 in its low nibbles and of rows 8 to 15 in its high ones.
Byte    Below MIDDLE, the four codes as a number in base 3, with a fifth code of 2. From MIDDLE on,
        likewise up to 40 with a fifth code of 1. The top bit negates all five trits. So one look-up
        of seven bits gives the four, and one of the upper six bits gives the fifth.
"""

from typing import Any

from llvmlite import ir
from numba import int32, types

from tritwise.backends.cpu.simd.language import I8, I32, call_llvm, inline, pointer, primitive
from tritwise.backends.cpu.simd.vector import Vec, gather, shuffle

COLUMNS, LINES, HALF_LINE = 128, 6, 32
BLOCK_BYTES = HALF_LINE + 64 * LINES
MIDDLE = 84  # the first multiple of 4 past 3**4

_BYTES, _WORDS = ir.VectorType(I8, 64), ir.VectorType(I32, 16)
_NUMBERS = [*range(MIDDLE), *range(128 - MIDDLE)]
_FOURS = [sum(number // 3**i % 3 << 2 * i for i in range(4)) for number in _NUMBERS]
_FIFTHS = [1 if byte % 128 >= MIDDLE else 0 if byte >= 128 else 2 for byte in range(0, 256, 4)]


def _line(b: ir.IRBuilder, block: ir.Value, index: int) -> ir.Value:
    return b.load(pointer(b, block, _BYTES, HALF_LINE + 64 * index), align=1)


def _moved(b: ir.IRBuilder, vector: ir.Value, bits: list[int]) -> ir.Value:
    return b.lshr(b.bitcast(vector, _WORDS), _WORDS(bits * (16 // len(bits))))


def emit_word(b: ir.IRBuilder, block: ir.Value, index: int) -> ir.Value:
    """One of the first six words."""
    line, name = _line(b, block, index), "llvm.x86.avx512.vpermi2var.qi.512"
    codes = call_llvm(b, name, _BYTES, _BYTES(_FOURS[:64]), line, _BYTES(_FOURS[64:]))
    negated = b.sub(_BYTES([0b10101010] * 64), codes)
    return b.bitcast(b.select(b.icmp_signed("<", line, _BYTES(None)), negated, codes), _WORDS)


def emit_late_plane(b: ir.IRBuilder, block: ir.Value, index: int) -> ir.Value:
    """Plane 24 + `index`, with a code in each byte."""
    if index < LINES:
        upper = b.bitcast(_moved(b, _line(b, block, index), [2]), _BYTES)
        fifths = call_llvm(b, "llvm.x86.avx512.permvar.qi.512", _BYTES, _BYTES(_FIFTHS), upper)
        return b.bitcast(fifths, _WORDS)
    twice = shuffle(b, b.load(pointer(b, block, ir.VectorType(I32, 8)), align=1), [*range(8)] * 2)
    shift = 2 * (index - LINES)
    return b.and_(_moved(b, twice, [shift] * 8 + [shift + 4] * 8), _WORDS([0x03030303] * 16))


@primitive
def _early_word(_: Any, block: Any) -> Any:
    return Vec(int32, 1, 1, 16)(types.intp), lambda _, b, __, values: gather(b, [emit_word(b, values[0], 0)])


@primitive
def _late_word(_: Any, block: Any, index: Any) -> Any:
    def emit(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        word = _WORDS(None)
        for i in range(4):
            plane = emit_late_plane(b, values[0], 4 * index.literal_value + i)
            word = b.or_(word, b.shl(plane, _WORDS([2 * i] * 16)))
        return gather(b, [word])

    return Vec(int32, 1, 1, 16)(types.intp, index), emit


@inline
def word_of(blocks: int, index: int) -> Vec:
    """The word of 2-bit codes with this index, counted from the start of consecutive blocks."""
    block, own = blocks + (index >> 3) * BLOCK_BYTES, index & 7
    if own < LINES:
        return _early_word(block + 64 * own)
    return _late_word(block, 0) if own == LINES else _late_word(block, 1)
