"""Register tiles for each instruction set, and the sizes that suit the caches."""

from typing import NamedTuple

from tritwise.backends.cpu.simd.isa import CPU_NAME, ISA


class Tiles(NamedTuple):
    streaming: dict[int, int]  # packed weights, read straight from memory: panels for each count of tokens
    unpacked: tuple[int, int]  # packed weights, for many tokens: tokens and panels
    dense: dict[int, int]  # rows of weights for each count of tokens
    outer: dict[int, int]  # attention and other outer products: vectors for each count of rows


# By lanes and registers. The first was tuned on Zen 5 and the second on Zen 3; the others only
# fill their registers.
TILES = {
    (16, 32): Tiles({1: 4, 2: 4, 3: 4, 4: 4}, (6, 4), {1: 4, 2: 4, 4: 6}, {2: 4, 4: 4, 6: 4}),
    (8, 16): Tiles({1: 2, 2: 2, 3: 2, 4: 2}, (6, 1), {1: 6, 2: 4, 4: 2}, {2: 4, 4: 2, 6: 2}),
    (4, 32): Tiles({1: 2, 2: 2, 3: 1, 4: 1}, (6, 1), {1: 8, 2: 6, 4: 4}, {2: 8, 4: 4, 6: 4}),
    (4, 16): Tiles({1: 1, 2: 1, 3: 1, 4: 1}, (3, 1), {1: 4, 2: 4, 4: 2}, {2: 4, 4: 2, 6: 2}),
}[ISA.lanes, ISA.registers]

# With a byte dot product and 32 registers, multiplying trits by int8 beats looking the sums up. In every
# other case of many tokens, the look-ups win.
MULTIPLIES_TRITS = ISA.dot in ("vpdpbusd", "sdot") and ISA.registers == 32

# A tile of look-ups takes as long as this many tokens of dot products, for each width of code.
LOOK_UP_TOKENS = {1: 24, 2: 36} if MULTIPLIES_TRITS else {1: 16, 2: 16}

# From here on, spreading the codes to bytes pays. Zen 5 unpacks them on ports that would otherwise idle.
MANY_TOKENS = 72 if CPU_NAME == "znver5" else 24

# Whether there are adders to spare beside the multipliers, which `simd/crossed.py` puts to work.
CROSSES = ISA.name == "avx512-vnni" and CPU_NAME == "znver5"
CROSSED_TOKENS = 28  # that needs spread codes, and repays them from here on

MAX_PANELS = max(TILES.streaming.values())  # matrices are padded to whole tiles
BAND_BYTES = 160 << 10  # of spread codes or of sums in a unit, for an L2 cache of 512 KiB or more
PREPARED_BYTES = 8 << 20  # of activations at a time, for the L3 cache


def outer_tokens(rows: int) -> int:
    """The lowest tile of outer products that holds so many rows, or else the highest."""
    return min((tokens for tokens in TILES.outer if tokens >= rows), default=max(TILES.outer))
