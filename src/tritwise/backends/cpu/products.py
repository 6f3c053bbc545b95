"""Turns a product into stages of a job. The public kernels and the plan both come through here."""

from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import dense, epilogue, outer, packed, prepare, tables
from tritwise.backends.cpu.kernels.matrix import LINE, MATRIX_FIELDS
from tritwise.backends.cpu.memory import address_of, round_up
from tritwise.backends.cpu.panels import Layout
from tritwise.backends.cpu.simd.floats import BF16, F32, KINDS, WIDTH
from tritwise.backends.cpu.simd.isa import ISA, LANES
from tritwise.backends.cpu.simd.tile import PANEL, RUN, Tile
from tritwise.backends.cpu.tiles import LOOK_UP_TOKENS, MANY_TOKENS, MULTIPLIES_TRITS, TILES
from tritwise.plan import Gate, Rule

RULES = {"float": prepare.LIMBS, "int8": prepare.PER_RUN, "int8_per_token": prepare.PER_TOKEN}
GATES = {None: epilogue.NO_GATE, "silu": epilogue.SILU, "relu2": epilogue.RELU2}
BAND_BYTES = 160 << 10  # of spread codes in a unit, for an L2 cache of 512 KiB or more
TABLE_PANELS = 80  # in a band of look-ups, whose sums must stay in that cache too
MIN_TABLE_ROWS = 192  # fewer do not repay building the tables
MAX_TABLE_COLUMNS = 1 << 15  # as many as one chain of float32 sums keeps its accuracy for
MAX_SPREAD_BYTES = 4 << 20  # for a single tile
PREPARED_BYTES = 8 << 20  # of activations at a time, for the L3 cache
MACS_PER_COST = 8  # int8 multiply-adds that take as long as a byte from memory
SHORT_ROW = 128  # below this many columns, horizontal sums outweigh the products
MANY_DENSE_ROWS = 48  # from here on, transposing dense weights pays
MAX_DENSE_ROWS = 516  # at a time, so that their sums stay in the L2 cache
NOTHING = Rows(0, 0)


class Input(NamedTuple):
    rows: Rows
    count: int  # type: ignore[assignment]
    gain: int = 0  # the address of an RMS norm's, if there is one
    eps: float = 0.0
    signs: int = 0  # likewise, of a rotation
    rotation_block: int = 0

    def part(self, first: int, count: int) -> "Input":
        return self._replace(rows=self.rows.below(first), count=count)


class Output(NamedTuple):
    rows: Rows
    bias: Rows = NOTHING
    accumulate: bool = False
    gate: Gate | None = None

    def below(self, rows: int) -> "Output":
        return self._replace(rows=self.rows.below(rows))

    def fields(self, count: int, outputs: int) -> tuple[int, ...]:
        """`epilogue.FIELDS`."""
        bias = self.bias.address, self.bias.stride, self.bias.kind
        return *self.rows, *bias, self.accumulate, GATES[self.gate], count, outputs


def rows_of(matrix: np.ndarray) -> Rows:
    return Rows(address_of(matrix), matrix.strides[0], matrix.strides[1], KINDS[matrix.dtype])


def matrix_fields(w: int, layout: Layout) -> tuple[int, ...]:
    return w, *(getattr(layout, name) for name, _ in MATRIX_FIELDS[1:])


def add_packed(job: Job, x: Input, w: int, layout: Layout, rule: Rule, out: Output) -> None:
    """Rows go in batches whose activations fit the L3 cache, each by the kernel that suits its size."""
    batch = PREPARED_BYTES // (layout.padded_columns * (4 if rule == "float" else 2))
    batch = max(12, batch // 96 * 96 or batch)  # whole tiles, of either kernel
    for first in range(0, x.count, batch):
        count = min(batch, x.count - first)
        looked_up = _looked_up(layout, rule, count)
        for add, start, rows in (_add_tables, 0, looked_up), (_add_dots, looked_up, count - looked_up):
            if rows:
                add(job, x.part(first + start, rows), w, layout, rule, out.below(first + start))


def _looked_up(layout: Layout, rule: Rule, count: int) -> int:
    """How many of the rows go through tables. A tile of those costs the same however few it holds."""
    shape = layout.block >= 2 * tables.PASS and layout.rows >= MIN_TABLE_ROWS
    slower = MULTIPLIES_TRITS and layout.bits == 2 and rule != "float"
    if slower or not (layout.signs and shape and layout.columns <= MAX_TABLE_COLUMNS):
        return 0
    tile_rows, limbs = (tables.HALF, prepare.LIMB_COUNT) if rule == "float" else (tables.TOKENS, 1)
    rest = count % tile_rows
    return count if rest * limbs > LOOK_UP_TOKENS[layout.bits] else count - rest


def _source(job: Job, x: Input, layout: Layout, rule: Rule, rows: int, nbytes: int) -> prepare.Source:
    """For `rows` rows, padding included, that take `nbytes` once they are prepared."""
    padded = layout.padded_columns
    outliers = job.workspace("outliers", 8 * rows * (padded + 1)) if rule == "float" else 0
    fields = *x.rows, layout.columns, padded, *x[2:], job.workspace("prepared", nbytes), x.count
    return prepare.Source(*fields, RULES[rule], block=layout.block, zero=layout.zero, outliers=outliers)


def _add_dots(job: Job, x: Input, w: int, layout: Layout, rule: Rule, out: Output) -> None:
    limbs, padded = prepare.LIMB_COUNT if rule == "float" else 1, layout.padded_columns
    spread_bytes = layout.groups * packed.SPREAD_HEADER + PANEL * padded
    tile = _tile(layout, rule, x.count, spread_bytes)
    rows = round_up(x.count, tile.tokens // limbs)
    whole_groups = rule == "int8_per_token" and layout.bits <= 2  # wider codes would overflow int32
    span = layout.group_columns // layout.block if whole_groups else 1
    source = _source(job, x, layout, rule, rows, rows * limbs * padded // layout.block * tile.token_bytes)
    kernel = compiled(prepare.prepare_packed, layout.bits, min(RUN, layout.block), tile.shuffled)
    job.add(
        kernel, source._replace(tokens=tile.tokens, span=span), rows, 16 * limbs * padded, 5 * padded + LINE
    )

    tiles, band, scratch = layout.panels // tile.panels, 1, packed.BAND
    if tile.unpacked:
        band = max(1, min(BAND_BYTES // (tile.panels * spread_bytes), tiles // (8 * job.threads)))
        scratch += band * tile.panels * spread_bytes
    fields = *out.fields(x.count, layout.rows), *matrix_fields(w, layout)
    arguments = packed.Product(*fields, source.target, span, source.outliers, tiles, band)
    cost = band * tile.panels * max(layout.panel_bytes, PANEL * padded * x.count * limbs // MACS_PER_COST)
    job.add(compiled(packed.packed_product, tile), arguments, -(-tiles // band), cost, scratch)


def _tile(layout: Layout, rule: Rule, count: int, spread_bytes: int) -> Tile:
    multiplied = rule == "int8" and layout.block > RUN
    shuffled = layout.signs and layout.bits == 1 and ISA.dot == "pmaddubsw"
    tokens = count * prepare.LIMB_COUNT if rule == "float" else count
    wide, panels = TILES.unpacked
    if (
        tokens >= MANY_TOKENS
        and layout.bits < 8
        and not shuffled
        and panels * spread_bytes <= MAX_SPREAD_BYTES
    ):
        panels = max(1, panels // 2) if multiplied else panels  # multipliers need a second set of sums
        return Tile(layout.bits, layout.block, multiplied, wide, panels, unpacked=True)
    if rule == "float":
        tokens = prepare.LIMB_COUNT
    elif tokens > 4:  # a pass over the weights costs about as much as a token
        tokens = min(4, 3, key=lambda each: -(-count // each) * (each + 1))
    if shuffled:  # four registers of rows
        return Tile(1, layout.block, False, tokens, 4 * LANES // PANEL, shuffled=True)
    return Tile(layout.bits, layout.block, multiplied, tokens, TILES.streaming[tokens], fives=layout.fives)


def _add_tables(job: Job, x: Input, w: int, layout: Layout, rule: Rule, out: Output) -> None:
    padded, tile_rows = layout.padded_columns, tables.HALF if rule == "float" else tables.TOKENS
    tiles, block_bytes = -(-x.count // tile_rows), LINE * layout.block + tables.STEPS
    source = _source(job, x, layout, rule, tiles * tile_rows, tiles * padded // layout.block * block_bytes)
    scratch = LINE * (layout.block + 1) + tables.HALF * (4 * padded + LINE)
    job.add(compiled(tables.prepare_tables), source, tiles * tile_rows // tables.HALF, 256 * padded, scratch)

    # As few bands as share evenly among the threads: each builds the tables anew.
    bands = round_up(-(-layout.panels // TABLE_PANELS), job.threads // gcd(job.threads, tiles))
    band = -(-layout.panels // bands)
    fields = *out.fields(x.count, layout.rows), *matrix_fields(w, layout)
    arguments = tables.TableProduct(
        *fields, source.outliers, source.target, layout.block, layout.panels, band
    )
    cost, scratch = 2 * band * PANEL * padded, tables.SUMS + band * PANEL * tables.ROW_BYTES
    kernel = compiled(tables.table_product, tables.Table(layout.bits))
    job.add(kernel, arguments, tiles * -(-layout.panels // band), cost, scratch)


def add_dense(
    job: Job, x: Input, w: Rows, shape: tuple[int, int], out: Output, batches: int = 1, batch_stride: int = 0
) -> None:
    """Each of the `batches` of weights meets its share of the rows of `x`."""
    outputs, columns = shape
    padded = round_up(columns, 32) | 32  # an odd multiple keeps the rows in different cache sets
    most, sharing = max(4, min(MAX_DENSE_ROWS, PREPARED_BYTES // (8 * padded)) // 4 * 4), x.count // batches
    size = 4 if w.kind == F32 else 2
    if along_k := w.stride == size and columns >= SHORT_ROW and sharing < MANY_DENSE_ROWS:
        tokens = sharing if sharing in TILES.dense else 4
        kernel = compiled(dense.dense_product, dense.DenseTile(w.kind, tokens, TILES.dense[tokens]))
        band, scratch = dense.BAND, dense.SCRATCH_BYTES
    else:
        tokens = min(TILES.outer) if sharing <= 4 else max(TILES.outer)
        vectors = max(TILES.outer[tokens], WIDTH // LANES)  # outputs are copied and finished WIDTH at a time
        kernel = compiled(outer.outer_product, outer.OuterTile(tokens, vectors))
        # Weights that lie along N are read in long runs, as far as the threads and the cache allow.
        height = min(most, sharing) + tokens
        wanted = (
            0
            if abs(w.stride) < abs(w.row_stride)
            else min(outputs // (2 * job.threads), BAND_BYTES // (4 * height))
        )
        band = round_up(max(1, wanted), outer.MAX_OUTPUTS)
        scratch = outer.SUMS + 4 * height * band
    prepare_rows = compiled(prepare.prepare_dense, LANES, 2 if along_k and w.kind == BF16 else 1)
    ready = job.workspace("prepared", 4 * (min(most, x.count) + tokens) * padded)

    together = max(1, most // sharing)  # batches in a stage
    for batch, skipped in product(range(0, batches, together), range(0, sharing, most)):
        some, rows, first = (
            min(together, batches - batch),
            min(most, sharing - skipped),
            batch * sharing + skipped,
        )
        source = prepare.Source(*x.rows.below(first), columns, padded, *x[2:], ready, some * rows)
        job.add(prepare_rows, source, some * rows + -rows % tokens, 8 * padded)
        weights = w._replace(address=w.address + batch * batch_stride)
        fields = *out.below(first).fields(some * rows, outputs), *weights, columns, ready, padded
        cost = min(outputs, band) * columns * max(size, rows // 2)
        arguments = dense.DenseProduct(*fields, band, rows, batch_stride)
        job.add(kernel, arguments, some * -(-outputs // band), cost, scratch)
