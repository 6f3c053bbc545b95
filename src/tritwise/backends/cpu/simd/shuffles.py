"""The dot product of 1-bit codes by byte shuffles, which takes half the instructions of pmaddubsw.

Tables    For each four activations, entry i is the sum of the magnitudes of those whose signs agree with
          the bits of i. It has ten bits, and is stored as 16 bytes of low halves and 16 of high halves.
Overflow  A byte takes the 8 look-ups of a word (8 * 31), and an int16 those of a block (32 * 1023).
"""

from llvmlite import ir

from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import I8
from tritwise.backends.cpu.simd.tile import BYTES, HALVES, WORDS, Emitter, constant
from tritwise.backends.cpu.simd.vector import shuffle

HALF_BITS = 5
MAX_ENTRY = (1 << 2 * HALF_BITS) - 1
SPANS = range(0, 4 * LANES, 16)  # x86 shuffles work within 16 bytes


class Shuffles(Emitter):
    def zipped(self, first: ir.Value, second: ir.Value, size: int) -> list[ir.Value]:
        """Pieces of `size` bytes from each in turn: those of each span's lower half, then the upper."""
        pieces = [
            (at + source + i) for at in range(0, 8, size) for source in (0, 4 * LANES) for i in range(size)
        ]
        orders = ([span + half + piece for span in SPANS for piece in pieces] for half in (0, 8))
        return [shuffle(self.builder, first, order, second) for order in orders]

    def by_byte(self, words: list[ir.Value]) -> list[ir.Value]:
        """Four parts' words as four registers, each with one byte of all their rows."""
        order = [span + 4 * row + byte for span in SPANS for byte in range(4) for row in range(4)]
        a, b, c, d = (
            self.pinned(shuffle(self.builder, self.builder.bitcast(w, BYTES), order)) for w in words
        )
        return [
            each
            for pair in zip(self.zipped(a, b, 4), self.zipped(c, d, 4), strict=True)
            for each in self.zipped(*pair, 8)
        ]

    def look_up(self, address: ir.Value, offset: int, nibbles: ir.Value) -> ir.Value:
        table = shuffle(
            self.builder, self.load(address, offset, ir.VectorType(I8, 16)), [*range(16)] * len(SPANS)
        )
        return self.x86("avx2.pshuf.b" if LANES == 8 else "avx512.pshuf.b.512", BYTES, table, nibbles)

    def word(self, words: list[ir.Value], x_at: ir.Value, offset: int) -> list[ir.Value]:
        """The sums of the low and of the high halves, for each token."""
        b, sums = self.builder, [BYTES(None)] * (2 * self.tile.tokens)
        for byte, codes in enumerate(self.by_byte(words)):
            for nibble in 0, 1:
                moved = b.lshr(b.bitcast(codes, HALVES), constant(HALVES, 4 * nibble))
                nibbles = b.and_(b.bitcast(moved, BYTES), constant(BYTES, 15))
                for i, total in enumerate(sums):
                    at = offset + i // 2 * self.tile.token_bytes + 64 * byte + 32 * nibble + 16 * (i % 2)
                    sums[i] = self.pinned(b.add(total, self.look_up(x_at, at, nibbles)))
        return sums

    def dot(self, totals: list[ir.Value], x_at: ir.Value, _: ir.Value) -> None:
        b, tile = self.builder, self.tile
        weights = BYTES([1, 1 << HALF_BITS] * (2 * LANES))
        for first in range(0, len(self.parts), 4):
            halves = [[HALVES(None)] * 2 for _ in range(tile.tokens)]
            for index in range(tile.block // tile.word):
                self.prefetch(range(first, first + 4), index)
                sums = self.word(self.words(range(first, first + 4), index), x_at, 8 * tile.word * index)
                for token, own in enumerate(halves):
                    both = self.zipped(sums[2 * token], sums[2 * token + 1], 1)
                    own[:] = [
                        b.add(total, self.pairs(new, weights)) for total, new in zip(own, both, strict=True)
                    ]
            for token, own in enumerate(halves):  # widening in this order undoes `by_byte`'s order of rows
                wide = [each for half in own for each in self.zipped(b.bitcast(half, BYTES), BYTES(None), 2)]
                for cell, each in enumerate(wide, token * len(self.parts) + first):
                    totals[cell] = b.add(totals[cell], b.bitcast(each, WORDS))
