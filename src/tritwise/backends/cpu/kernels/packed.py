"""out[M, N] = x[M, K] @ w[N, K].T, for weights in panels and activations from `prepare_packed`.

Tiling    For few tokens, a unit is one tile of panels, read straight from memory. Its panels lie far
          apart, which gives the memory system that many independent streams. For many tokens, a unit is
          a band of neighbouring tiles: its codes are spread to bytes once, and stay in the L2 cache
          while every token passes over them.
Overflow  A span is summed exactly in int32: see simd/dot.py, and MAX_COLUMNS.
"""

from typing import Any

from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.kernels.matrix import LINE, MATRIX_FIELDS, code_word, group_header, write_panel
from tritwise.backends.cpu.kernels.prepare import LIMB_COUNT, OFFSET, STEP, TOTAL
from tritwise.backends.cpu.simd.crossed import row_terms
from tritwise.backends.cpu.simd.dot import dot
from tritwise.backends.cpu.simd.floats import from_half
from tritwise.backends.cpu.simd.language import helper, inline, joined_record, prefetch, read
from tritwise.backends.cpu.simd.tile import AHEAD, MULTIPLIERS, NOTE_BYTES, PANEL, Tile
from tritwise.backends.cpu.simd.vector import (
    Vec,
    convert,
    fma,
    load,
    load_across,
    load_down,
    load_rows,
    store,
    store_rows,
    zeros,
)

CHAIN = 192  # float32 additions before a sum starts afresh: two levels keep the longest rows accurate
BAND = 4096  # offset in scratch of the spread codes; before them lie a tile's sums
SPREAD_HEADER = 2 * LINE  # scales and minimums as float32

Product: Any = joined_record(
    "Product",
    [
        *epilogue.FIELDS,
        *MATRIX_FIELDS,
        ("x", int),
        ("span", int),  # blocks that share a step
        ("outliers", int),  # as in `prepare.Source`, or 0 if there are no limbs
        ("tiles", int),  # along N
        ("band", int),  # tiles in a unit
    ],
)


@inline
def _scales(tile: Tile, at: int, panel_bytes: int, half: bool) -> Vec:
    if half:
        return from_half(load_across(uint16, at, PANEL, tile.panels, panel_bytes))
    return load_across(float32, at, PANEL, tile.panels, panel_bytes)


@inline
def _offsets(tile: Tile, note: int) -> Vec:
    return load_down(int32, note + OFFSET, 1, tile.tokens, tile.token_bytes)


@inline
def _add_to(tile: Tile, at: int, sums: Vec) -> None:
    before = load_rows(float32, at, PANEL, tile.tokens, tile.panels, tile.panels * LINE)
    store_rows(at, before + sums, tile.panels * LINE)


@inline
def _tile_sums(tile: Tile, a: Product, w: int, panel_bytes: int, x: int, out: int) -> None:
    """Store float32 [token, panel, row], summed over all of K."""
    half = not tile.unpacked and a.scale_bytes < LINE
    span = 1 if tile.multiplied else a.span
    spans = a.group_columns // (tile.block * span)
    total = zeros(float32, tile.tokens, tile.panels, PANEL)
    store_rows(out, total, tile.panels * LINE)
    chain, x_bytes = CHAIN, tile.tokens * tile.token_bytes  # of a block
    share = x_bytes * tile.run // tile.block  # what a run prefetches of the block after next
    for _ in range(a.groups):
        header = w
        w += SPREAD_HEADER if tile.unpacked else a.header_bytes
        for _ in range(spans):
            sums, note = zeros(int32, tile.tokens, tile.panels, PANEL), 0
            if tile.crossed:  # its adders are busy, so the sums start from the offsets
                sums += _offsets(tile, x + tile.token_bytes - NOTE_BYTES)
            for _ in range(span):
                note = x + tile.token_bytes - NOTE_BYTES
                for run in range(tile.block // tile.run):
                    sums = dot(tile, sums, w, panel_bytes, x + run * tile.run, note + MULTIPLIERS + 4 * run)
                    w += tile.run_bytes
                    for line in range(0, share if tile.crossed else 0, LINE):
                        prefetch(x + 2 * x_bytes + run * share + line)
                x += x_bytes
            if not tile.crossed:
                sums = sums * tile.stride + _offsets(tile, note)
            steps = load_down(float32, note + STEP, 1, tile.tokens, tile.token_bytes)
            total = fma(convert(sums, float32) * steps, _scales(tile, header, panel_bytes, half), total)
            if a.header_bytes > a.scale_bytes:
                minimums = _scales(tile, header + (LINE // 2 if half else LINE), panel_bytes, half)
                total = fma(
                    load_down(float32, note + TOTAL, 1, tile.tokens, tile.token_bytes), minimums, total
                )
            chain -= 1
            if chain == 0:
                _add_to(tile, out, total)
                total, chain = zeros(float32, tile.tokens, tile.panels, PANEL), CHAIN
    _add_to(tile, out, total)


@helper
def _write(arguments: int, sums: int, tokens: int, panels: int, row: int, panel: int, spacing: int) -> None:
    """Finish the sums of a tile that starts at `row` and `panel`."""
    a = read(Product, arguments)
    limbs, token_bytes = LIMB_COUNT if a.outliers else 1, panels * LINE
    for token in range(min(tokens // limbs, a.rows - row)):
        for i in range(panels):
            at, own = sums + token * limbs * token_bytes + i * LINE, panel + i * spacing
            y = load(float32, at, PANEL)
            if a.outliers:
                y += load(float32, at + token_bytes, PANEL) + load(float32, at + 2 * token_bytes, PANEL)
            write_panel(a, y, row + token, own, at)


@inline
def _spread(tile: Tile, a: Product, record: int, records: int, target: int) -> None:
    """Rewrite records with float32 headers and a byte for each code."""
    mask = ((1 << tile.bits) - 1) * 0x01010101
    for _ in range(records):
        store(target, group_header(a, record, 0))
        if a.header_bytes > a.scale_bytes:
            store(target + LINE, group_header(a, record, 1))
        target += SPREAD_HEADER
        for index in range(a.group_columns * tile.bits // 32):
            prefetch(record + index * LINE + AHEAD)
            word = code_word(a, record, index)
            for plane in range(8 // tile.bits):
                store(target, word >> plane * tile.bits & mask)
                target += LINE
            if tile.crossed and index % 2:
                store(target, row_terms(tile, target + LINE - tile.run_bytes))
                target += LINE
        record += a.record_bytes


def packed_product(tile: Tile) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Product, arguments)
        rows = tile.tokens // LIMB_COUNT if a.outliers else tile.tokens  # of `out`, in a tile
        x_bytes = a.groups * a.group_columns // tile.block * tile.tokens * tile.token_bytes
        panel_bytes = a.groups * a.record_bytes
        spread_bytes = a.groups * (SPREAD_HEADER + a.group_columns // tile.run * tile.run_bytes)
        for start in range(first * a.band, end * a.band, a.band):
            count = min(a.band, a.tiles - start)
            if tile.unpacked:
                source = a.w + start * tile.panels * panel_bytes
                _spread(tile, a, source, count * tile.panels * a.groups, scratch + BAND)
            x = a.x
            for row in range(0, a.rows, rows):
                for i in range(count):
                    if tile.unpacked:
                        panel, spacing = (start + i) * tile.panels, 1
                        w, apart = scratch + BAND + i * tile.panels * spread_bytes, spread_bytes
                    else:
                        panel, spacing = start + i, a.tiles
                        w, apart = a.w + panel * panel_bytes, spacing * panel_bytes
                    for token in range(rows if tile.unpacked else 0):
                        for j in range(tile.panels):
                            prefetch(epilogue.place(a, row + token, (panel + j) * PANEL))
                    _tile_sums(tile, a, w, apart, x, scratch)
                    _write(arguments, scratch, tile.tokens, tile.panels, row, panel, spacing)
                x += x_bytes

    return kernel
