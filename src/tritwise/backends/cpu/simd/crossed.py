"""Winograd's inner product on bytes, which moves work from the multipliers to the adders. Needs AVX-512 VNNI.

Method    (x + d)(y + c) = xc + yd + xy + cd, so for activations x, y and their codes c, d one multiplication
          does the work of two. The sums of xy and of cd are known beforehand, for each token and for each
          row, and a run's sum starts from minus those. Column i of a run goes with column i + 16.
Tiling    Zen 5 has two pipes that multiply and four that add, so two tokens in three go this way.
Layout    A run of spread codes ends with a line of `row_terms`. A token's block is followed by an int32 for
          each run, before the note.
Overflow  Such a token's values lie in [-127, 126], and are stored plus UNSIGNED_SHIFT in a run's first half
          and SIGNED_SHIFT in its second, so a byte has room for a code of up to 2. Sums may wrap on the way;
          at the end of a run they fit int16.
"""

from typing import Any

from llvmlite import ir
from numba import int32, types

from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import inline, primitive
from tritwise.backends.cpu.simd.tile import (
    BYTES,
    MULTIPLIERS,
    RUN,
    TERM_BYTES,
    WORDS,
    Emitter,
    constant,
)
from tritwise.backends.cpu.simd.vector import Vec, gather

UNSIGNED_SHIFT, SIGNED_SHIFT = 127, -1
HALF = RUN // 8  # of a run, in words


@inline
def is_crossed(token: int) -> bool:
    """`token` counts from the first of a tile."""
    return token % 3 < 2


class Crossed(Emitter):
    def crossed(self, sums: ir.Value, x: ir.Value, y: ir.Value, c: ir.Value, d: ir.Value) -> ir.Value:
        b = self.builder
        unsigned, signed = (b.add(b.bitcast(p, BYTES), b.bitcast(q, BYTES)) for p, q in ((x, d), (y, c)))
        return self.quads(sums, b.bitcast(unsigned, WORDS), b.bitcast(signed, WORDS))

    def dot(self, totals: list[ir.Value], x_at: ir.Value, factor_at: ir.Value) -> None:
        b, tile, parts = self.builder, self.tile, range(len(self.parts))
        tokens = [token * tile.token_bytes for token in range(tile.tokens)]
        sums = [[WORDS(None)] * len(parts) for _ in tokens]
        for token in filter(is_crossed, range(tile.tokens)):
            term = self.broadcast(factor_at, tokens[token] - MULTIPLIERS - TERM_BYTES)
            sums[token] = [b.add(term, row_terms) for row_terms in self.words(parts, 2 * HALF)]
        for index in range(HALF):
            codes = list(zip(self.words(parts, index), self.words(parts, index + HALF), strict=True))
            for token, own in enumerate(sums):
                x, y = (self.broadcast(x_at, tokens[token] + 4 * word) for word in (index, index + HALF))
                for part, (c, d) in enumerate(codes):
                    if is_crossed(token):
                        own[part] = self.crossed(own[part], x, y, c, d)
                    else:
                        own[part] = self.quads(self.quads(own[part], c, x), d, y)
        for token, own in enumerate(sums):
            multiplier = self.broadcast(factor_at, tokens[token])
            for cell, each in enumerate(own, token * len(parts)):
                totals[cell] = self.pinned(
                    self.x86("avx512.vpdpwssd.512", WORDS, totals[cell], each, multiplier)
                )


@primitive
def row_terms(_: Any, tile: Any, run_at: Any) -> Any:
    """Minus what a run of spread codes gives with activations of 0."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        emitter, sums = Crossed(builder, tile.value, [values[1]]), WORDS(None)
        for index in range(HALF if tile.value.crossed else 0):
            codes = (emitter.words(range(1), word)[0] for word in (index, index + HALF))
            sums = emitter.crossed(
                sums, constant(BYTES, UNSIGNED_SHIFT), constant(BYTES, SIGNED_SHIFT), *codes
            )
        return gather(builder, [builder.neg(sums)])

    return Vec(int32, 1, 1, LANES)(tile, types.intp), emit
