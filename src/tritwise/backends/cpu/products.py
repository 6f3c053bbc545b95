"""Turns a product into stages of a job. The public kernels and the plan both come through here."""

from typing import NamedTuple

import numpy as np

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import dense, epilogue, packed, prepare
from tritwise.backends.cpu.memory import address_of, round_up
from tritwise.backends.cpu.panels import Layout
from tritwise.backends.cpu.simd.dot import PANEL, RUN, Tile
from tritwise.backends.cpu.simd.floats import BF16, F32, KINDS
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.tiles import TILES
from tritwise.plan import Gate, Rule

RULES = {"float": prepare.LIMBS, "int8": prepare.PER_RUN, "int8_per_token": prepare.PER_TOKEN}
GATES = {None: epilogue.NO_GATE, "silu": epilogue.SILU, "relu2": epilogue.RELU2}
MANY_TOKENS = 24  # from here on, spreading the codes to bytes pays
BAND_BYTES = 160 << 10  # of spread codes in a unit, for an L2 cache of 512 KiB or more
MAX_SPREAD_BYTES = 4 << 20  # for a single tile
PREPARED_BYTES = 8 << 20  # of activations at a time, for the L3 cache
MACS_PER_COST = 8  # int8 multiply-adds that take as long as a byte from memory
NOTHING = Rows(0, 0)


class Input(NamedTuple):
    rows: Rows
    count: int
    gain: int = 0  # the address of an RMS norm's, if there is one
    eps: float = 0.0


class Output(NamedTuple):
    rows: Rows
    bias: Rows = NOTHING
    residual: int = 0
    gate: Gate | None = None

    def fields(self, first: int, count: int, outputs: int) -> tuple[int, ...]:
        """`epilogue.FIELDS`, for `count` rows from `first` on."""
        residual = self.residual and self.residual + first * self.rows.row_stride
        bias = self.bias.address, self.bias.stride, self.bias.kind
        return *self.rows.below(first), *bias, residual, GATES[self.gate], count, outputs


def rows_of(matrix: np.ndarray) -> Rows:
    return Rows(address_of(matrix), *matrix.strides, KINDS[matrix.dtype])


def matrix_fields(w: int, layout: Layout) -> tuple[int, ...]:
    return w, *(getattr(layout, name) for name, _ in packed.MATRIX_FIELDS[1:])


def add_packed(job: Job, x: Input, w: int, layout: Layout, rule: Rule, out: Output) -> None:
    limbs = prepare.LIMB_COUNT if rule == "float" else 1
    padded = layout.padded_columns
    whole_rows = rule == "int8_per_token" and layout.bits <= 2  # wider codes would overflow int32
    span = layout.group_columns // layout.block if whole_rows else 1
    blocks = padded // layout.block
    spread_bytes = layout.groups * packed.SPREAD_HEADER + PANEL * padded
    most = min(x.count, max(12, PREPARED_BYTES // (limbs * padded) // 12 * 12))
    for first in range(0, x.count, most):
        count = min(most, x.count - first)
        tile = _tile(layout, rule, count, spread_bytes)
        units = round_up(count, tile.tokens // limbs)
        ready = job.workspace("prepared", (most + 5) * limbs * blocks * tile.token_bytes)
        outliers = job.workspace("outliers", (most + 5) * 8 * (padded + 1)) if limbs > 1 else 0
        source = prepare.Source(
            *x.rows.below(first), layout.columns, padded, x.gain, x.eps, ready,
            count, RULES[rule], tile.tokens, layout.block, span, layout.zero, outliers,
        )  # fmt: skip
        kernel = compiled(prepare.prepare_packed, layout.bits, min(RUN, layout.block))
        job.add(kernel, source, units, 16 * limbs * padded, 4 * padded)

        tiles, band, scratch = layout.panels // tile.panels, 1, packed.BAND
        if tile.unpacked:
            band = max(1, min(BAND_BYTES // (tile.panels * spread_bytes), tiles // (8 * job.threads)))
            scratch += band * tile.panels * spread_bytes
        fields = *out.fields(first, count, layout.rows), *matrix_fields(w, layout)
        cost = band * tile.panels * max(layout.panel_bytes, PANEL * padded * count * limbs // MACS_PER_COST)
        arguments = packed.Product(*fields, ready, span, outliers, tiles, band)
        job.add(compiled(packed.packed_product, tile), arguments, -(-tiles // band), cost, scratch)


def _tile(layout: Layout, rule: Rule, count: int, spread_bytes: int) -> Tile:
    multiplied = rule == "int8" and layout.block > RUN
    tokens = count * prepare.LIMB_COUNT if rule == "float" else count
    wide, panels = TILES.unpacked
    if tokens >= MANY_TOKENS and layout.bits < 8 and panels * spread_bytes <= MAX_SPREAD_BYTES:
        return Tile(layout.bits, layout.block, multiplied, wide, panels, unpacked=True)
    if rule == "float":
        tokens = prepare.LIMB_COUNT
    elif tokens > 4:  # a pass over the weights costs about as much as a token
        tokens = min(4, 3, key=lambda each: -(-count // each) * (each + 1))
    return Tile(layout.bits, layout.block, multiplied, tokens, TILES.streaming[tokens])


def add_dense(job: Job, x: Input, w: Rows, shape: tuple[int, int], out: Output) -> None:
    """Along K, `w` must be contiguous."""
    outputs, columns = shape
    padded = round_up(columns, 32) | 32  # an odd multiple keeps the rows in different cache sets
    tokens = x.count if x.count in TILES.dense else 4
    tile = dense.DenseTile(w.kind, tokens, TILES.dense[tokens])
    most = min(x.count, max(4, PREPARED_BYTES // (8 * padded) // 4 * 4))
    for first in range(0, x.count, most):
        count = min(most, x.count - first)
        ready = job.workspace("prepared", 4 * (most + 3) * padded)
        source = prepare.Source(*x.rows.below(first), columns, padded, x.gain, x.eps, ready, count)
        kernel = compiled(prepare.prepare_dense, LANES, 2 if w.kind == BF16 else 1)
        job.add(kernel, source, round_up(count, tokens), 8 * padded)
        fields = *out.fields(first, count, outputs), w.address, w.row_stride, columns, ready, padded
        cost = min(outputs, dense.BAND) * columns * max(4 if w.kind == F32 else 2, count // 2)
        kernel = compiled(dense.dense_product, tile)
        job.add(kernel, dense.DenseProduct(*fields), -(-outputs // dense.BAND), cost, dense.SCRATCH_BYTES)
