"""The integer dot product of packed codes and int8 activations, in each instruction set's own way.

Each int32 lane belongs to one of a panel's 16 rows, so there is no horizontal sum. A mask takes a
*plane* out of a word of codes: four weights, one to a byte, which meet four broadcast activations.

Overflow  Where sums pass through int16, a lane gains at most 2 * code * 128 a plane, and we widen
          before that can reach 32,768. With multipliers, a block's int32 sum is at most
          128 * 3 * 128 * MAX_MULTIPLIER < 2**31.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from tritwise.backends.cpu.simd import fives
from tritwise.backends.cpu.simd.crossed import Crossed
from tritwise.backends.cpu.simd.isa import HAS_GFNI, ISA, LANES
from tritwise.backends.cpu.simd.language import I8, I64, call_llvm, primitive
from tritwise.backends.cpu.simd.shuffles import Shuffles
from tritwise.backends.cpu.simd.tile import (
    BYTES,
    HALVES,
    MULTIPLIER_FORM,
    PAIRED,
    PANEL,
    RUN,
    WORDS,
    Emitter,
    Tile,
    constant,
)
from tritwise.backends.cpu.simd.vector import gather, shuffle


@dataclass(frozen=True)
class _Plane:
    """(word >> shift) & mask, in each byte, is 2**excess times (part of) four codes."""

    shift: int
    mask: int
    column: int
    excess: int = 0


def _planes(tile: Tile) -> list[_Plane]:
    if tile.unpacked or (tile.bits == 8 and ISA.dot == "vpdpbusd"):
        return [_Plane(0, 0xFF, 0)]
    if tile.bits == 8:  # whole bytes would saturate pmaddubsw and be negative to sdot
        return [_Plane(0, 0x0F, 0), _Plane(4, 0x0F, 0, excess=-4)]
    planes, mask = [], (1 << tile.bits) - 1
    for index in range(8 // tile.bits):
        # For a single token, shifts are a large share of the work: every other plane goes without.
        excess = tile.bits * (index % 2) if tile.tokens == 1 and tile.bits < 4 and not HAS_GFNI else 0
        planes.append(_Plane(tile.bits * index - excess, mask << excess, 4 * index, excess))
    return planes


class _Multiplies(Emitter):
    def extract(self, word: ir.Value, plane: _Plane) -> ir.Value:
        b = self.builder
        if plane.mask == 0xFF:
            return word
        if HAS_GFNI and plane.shift:  # a bit matrix shifts and masks at once
            matrix = sum(1 << plane.shift + bit + 8 * (7 - bit) for bit in range(plane.mask.bit_length()))
            matrices = b.bitcast(constant(ir.VectorType(I64, LANES // 2), matrix), BYTES)
            moved = self.x86(f"vgf2p8affineqb.{32 * LANES}", BYTES, b.bitcast(word, BYTES), matrices, I8(0))
            return b.bitcast(moved, WORDS)
        return b.and_(b.lshr(word, constant(WORDS, plane.shift)), constant(WORDS, plane.mask * 0x01010101))

    def multiply_add(self, sums: ir.Value | None, codes: ir.Value, x: ir.Value) -> ir.Value:
        b = self.builder
        if ISA.dot == "vpdpbusd":
            sums = self.quads(sums or WORDS(None), codes, x)
            return self.pinned(sums) if self.tile.fives else sums
        operands = b.bitcast(codes, BYTES), b.bitcast(x, BYTES)
        if ISA.dot == "sdot":
            return call_llvm(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, sums or WORDS(None), *operands)
        if ISA.dot == "pmaddubsw":
            pairs = self.pairs(*operands)
            return self.pinned(pairs if sums is None else b.add(sums, pairs))
        codes, x, eight = b.bitcast(codes, HALVES), b.bitcast(x, HALVES), constant(HALVES, 8)
        low = b.mul(b.and_(codes, constant(HALVES, 0xFF)), b.ashr(b.shl(x, eight), eight))
        return b.add(b.add(sums or HALVES(None), low), b.mul(b.lshr(codes, eight), b.ashr(x, eight)))

    def widen(self, sums: ir.Value, multiplier: ir.Value | None) -> ir.Value:
        """Partial sums as int32, times the multiplier."""
        b = self.builder
        if not PAIRED and (multiplier is None or ISA.dot == "sdot"):
            return sums if multiplier is None else b.mul(sums, multiplier)
        factor = multiplier or constant(WORDS, MULTIPLIER_FORM)
        if ISA.dot == "portable":
            sixteen = constant(WORDS, 16)
            words = b.bitcast(sums, WORDS)
            both = b.add(b.ashr(b.shl(words, sixteen), sixteen), b.ashr(words, sixteen))
            return b.mul(both, b.lshr(factor, sixteen))
        # vpdpbusd's sum over a run fits the low half of its lane, and the multiplier's high half is 0.
        name = "avx2.pmadd.wd" if LANES == 8 else "avx512.pmaddw.d.512"
        return self.x86(name, WORDS, b.bitcast(sums, HALVES), b.bitcast(factor, HALVES))

    def finish(self, total: ir.Value, partial: dict[int, ir.Value], multiplier: ir.Value | None) -> ir.Value:
        """Add one lane group's partial sums, keyed by their excess, to its total."""
        b, sums = self.builder, partial[0]
        for excess, other in partial.items():
            if excess > 0:
                sums = b.add(sums, b.ashr(other, constant(other.type, excess)))
            elif excess < 0:
                total = b.add(total, b.shl(self.widen(other, None), constant(WORDS, -excess)))
        return b.add(total, self.widen(sums, multiplier))

    def stretches(self, planes: list[_Plane]) -> Iterator[range]:
        """The run's words, in stretches whose sums cannot overflow before they are widened."""
        words = self.tile.run // self.tile.word
        largest = min((1 << self.tile.bits) - 1, planes[0].mask)
        gain = max(
            2 * 128 * largest * (len(planes) if excess == 0 else len(planes) // 2 << excess)
            for excess in {max(0, plane.excess) for plane in planes}
        )
        most = 32767 // gain if PAIRED else words
        most = min(most, RUN // self.tile.word) if self.tile.multiplied else most
        length = -(-words // -(-words // most))
        return (range(first, min(first + length, words)) for first in range(0, words, length))

    def codes(self, parts: range, index: int, planes: list[_Plane]) -> Iterator[list[ir.Value]]:
        """Each plane of the word with this index, for each of the parts."""
        b, blocks = self.builder, [self.parts[i][0] for i in parts]
        self.prefetch(parts, index)
        if self.tile.fives and index >= fives.LINES:
            for late in range(4 * (index - fives.LINES), 4 * (index + 1 - fives.LINES)):
                yield [fives.emit_late_plane(b, block, late) for block in blocks]
            return
        words = (
            [fives.emit_word(b, at, index) for at in blocks] if self.tile.fives else self.words(parts, index)
        )
        for plane in planes:
            yield [self.extract(word, plane) for word in words]

    def dot(self, totals: list[ir.Value], x_at: ir.Value, factor_at: ir.Value) -> None:
        """Update `totals`, which has a register for each token and each part."""
        tile, planes, parts = self.tile, _planes(self.tile), range(len(self.parts))
        width = ISA.registers // 8  # parts at a time, so that their partial sums fit in the registers
        for first, stretch in product(parts[::width], self.stretches(planes)):
            some = parts[first : first + width]
            cells = [[token * len(parts) + part for part in some] for token in range(tile.tokens)]
            partial: dict[int, dict[int, ir.Value]] = {cell: {} for row in cells for cell in row}
            if not PAIRED and not tile.multiplied:  # the totals themselves can take the sums
                for cell, sums in partial.items():
                    sums[0], totals[cell] = totals[cell], WORDS(None)
            for index in stretch:
                for plane, codes in zip(planes, self.codes(some, index, planes), strict=True):
                    for token, row in enumerate(cells):
                        x = self.broadcast(x_at, token * tile.token_bytes + index * tile.word + plane.column)
                        for cell, part in zip(row, codes, strict=True):
                            partial[cell][plane.excess] = self.multiply_add(
                                partial[cell].get(plane.excess), part, x
                            )
            for token, row in enumerate(cells):
                offset = token * tile.token_bytes + 4 * (stretch.start * tile.word // RUN)
                multiplier = self.broadcast(factor_at, offset) if tile.multiplied else None
                for cell in row:
                    total = self.finish(totals[cell], partial[cell], multiplier)
                    totals[cell] = self.pinned(total) if tile.fives else total


@primitive
def dot(_: Any, tile: Any, sums: Any, codes_at: Any, panel_bytes: Any, x_at: Any, multiplier_at: Any) -> Any:
    """sums[token, panel, row] + multiplier[token] * (the row's codes . the token's activations), for a run.

    Panels lie `panel_bytes` apart, and tokens and their multipliers `tile.token_bytes`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        cells = [builder.extract_value(values[1], index) for index in range(sums.rows * sums.columns)]
        pieces = product(cells, range(0, PANEL, LANES))
        totals = [shuffle(builder, cell, range(first, first + LANES)) for cell, first in pieces]
        panels = [builder.add(values[2], builder.mul(values[3], I64(i))) for i in range(sums.columns)]
        way = Shuffles if tile.value.shuffled else Crossed if tile.value.crossed else _Multiplies
        way(builder, tile.value, panels).dot(totals, values[4], values[5])
        while (lanes := totals[0].type.count) < PANEL:
            halves = zip(totals[::2], totals[1::2], strict=True)
            totals = [shuffle(builder, low, range(2 * lanes), high) for low, high in halves]
        return gather(builder, totals)

    return sums(tile, sums, *[types.intp] * 4), emit
