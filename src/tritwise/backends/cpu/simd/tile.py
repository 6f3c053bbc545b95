"""The shape of an integer dot product, and what the ways of emitting one have in common."""

from dataclasses import dataclass

from llvmlite import ir

from tritwise.backends.cpu.simd import fives
from tritwise.backends.cpu.simd.isa import ISA, LANES
from tritwise.backends.cpu.simd.language import I8, I16, I32, Static, call_llvm, emit_prefetch, pointer
from tritwise.backends.cpu.simd.vector import splat

PANEL = 16  # rows
RUN = 32  # columns that share a multiplier
MAX_MULTIPLIER = 32767
PAIRED = ISA.dot in ("pmaddubsw", "portable")  # sums start as int16, two to a row
MULTIPLIER_FORM = 0x10001 if PAIRED else 1  # a multiplier is stored times this
NOTE_BYTES = 32  # what follows a token's activations in each block
MULTIPLIERS = 16  # where a note has an int32 for each run
TERM_BYTES = 16  # before a note, in a crossed tile
AHEAD = 3072 if LANES == 16 else 1536  # how far each panel is prefetched; tuned on Zen 5 and Zen 3
WORDS, HALVES, BYTES = (ir.VectorType(kind, LANES * 32 // kind.width) for kind in (I32, I16, I8))


@dataclass(frozen=True)
class Tile(Static):
    """`tokens` rows of activations by `panels` panels of weights, summed in registers."""

    bits: int  # of a code
    block: int  # columns that share a step
    multiplied: bool  # whether each RUN of a block has an integer multiplier as well
    tokens: int
    panels: int
    unpacked: bool = False  # whether the codes have been spread to a byte each
    shuffled: bool = False  # whether the activations are tables for `shuffles.py`
    fives: bool = False  # whether the codes are five trits to a byte
    crossed: bool = False  # whether `crossed.py` multiplies; only if unpacked and multiplied

    @property
    def run(self) -> int:
        """Columns in one call of `dot`."""
        return RUN if self.multiplied and not self.fives else self.block

    @property
    def run_bytes(self) -> int:
        if self.fives:
            return fives.BLOCK_BYTES
        return PANEL * self.run * (8 if self.unpacked else self.bits) // 8 + 4 * PANEL * self.crossed

    @property
    def word(self) -> int:
        """Columns in a word of codes."""
        return 4 if self.unpacked else 32 // self.bits

    @property
    def token_bytes(self) -> int:
        return self.block * (8 if self.shuffled else 1) + TERM_BYTES * self.crossed + NOTE_BYTES

    @property
    def stride(self) -> int:
        return 2 if self.bits == 1 else 1


def constant(kind: ir.VectorType, value: int) -> ir.Constant:
    return kind([value] * kind.count)


class Emitter:
    """Writes one call of `dot`. A *part* is as many of a panel's rows as fill a register."""

    def __init__(self, builder: ir.IRBuilder, tile: Tile, panels: list[ir.Value]) -> None:
        self.builder, self.tile = builder, tile
        self.parts = [(panel, 4 * row) for panel in panels for row in range(0, PANEL, LANES)]

    def x86(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        return call_llvm(self.builder, f"llvm.x86.{name}", result, *arguments)

    def load(self, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.load(pointer(self.builder, address, kind, offset), align=1)

    def broadcast(self, address: ir.Value, offset: int) -> ir.Value:
        return splat(self.builder, self.load(address, offset, I32), LANES)

    def prefetch(self, parts: range, index: int) -> None:
        """One line for each panel that starts among the parts, as long as the run has that many."""
        for panel, offset in (self.parts[i] for i in parts):
            if offset == 0 and 4 * PANEL * index < self.tile.run_bytes and not self.tile.unpacked:
                emit_prefetch(self.builder, pointer(self.builder, panel, I8, 4 * PANEL * index + AHEAD))

    def words(self, parts: range, index: int) -> list[ir.Value]:
        """The word of codes with this index, for each of the parts."""
        return [self.load(self.parts[i][0], self.parts[i][1] + 4 * PANEL * index, WORDS) for i in parts]

    def pairs(self, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
        """The sums of neighbouring bytes' products."""
        return self.x86(
            "avx2.pmadd.ub.sw" if LANES == 8 else "avx512.pmaddubs.w.512", HALVES, unsigned, signed
        )

    def quads(self, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
        """`sums` plus those of four neighbouring bytes' products."""
        return self.x86(f"avx512.vpdpbusd.{32 * LANES}", WORDS, sums, unsigned, signed)

    def pinned(self, vector: ir.Value) -> ir.Value:
        """Keeps the work in order. LLVM would load everything first and add in a tree, and so spill."""
        return self.builder.asm(
            ir.FunctionType(vector.type, [vector.type]), "", "=v,0,~{memory}", [vector], True
        )
