"""Turns a product with packed weights into stages of a job."""

from math import gcd

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.dense import add_dense
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import packed, prepare, tables
from tritwise.backends.cpu.kernels.matrix import (
    LINE,
    MATRIX_FIELDS,
    SCRATCH_BYTES,
    STRETCH,
    Lookup,
    packed_floats,
)
from tritwise.backends.cpu.memory import round_up
from tritwise.backends.cpu.operands import Input, Output
from tritwise.backends.cpu.panels import Layout
from tritwise.backends.cpu.simd.isa import ISA, LANES
from tritwise.backends.cpu.simd.tile import PANEL, RUN, Tile
from tritwise.backends.cpu.tiles import (
    BAND_BYTES,
    CROSSED_TOKENS,
    CROSSES,
    LOOK_UP_TOKENS,
    MANY_TOKENS,
    MULTIPLIES_TRITS,
    PREPARED_BYTES,
    TILES,
)
from tritwise.plan import Rule

RULES = {"float": prepare.LIMBS, "int8": prepare.PER_RUN, "int8_per_token": prepare.PER_TOKEN}
TABLE_PANELS = 80  # in a band of look-ups, whose sums must stay in that cache too
MIN_TABLE_ROWS = 192  # fewer do not repay building the tables
MAX_TABLE_COLUMNS = 1 << 15  # as many as one chain of float32 sums keeps its accuracy for
MAX_SPREAD_BYTES = 4 << 20  # for a single tile
# Activations stay in float for so many outputs at most, and so many for each row past the third.
FLOAT_OUTPUTS = {"float": 128, "int8": PANEL, "int8_per_token": 0}
OUTPUTS_PER_ROW = {"float": 8, "int8": 1, "int8_per_token": 0}
MACS_PER_COST = 8  # int8 multiply-adds that take as long as a byte from memory


def matrix_fields(w: int, layout: Layout) -> tuple[int, ...]:
    return w, *(getattr(layout, name) for name, _ in MATRIX_FIELDS[1:])


def add_packed(job: Job, x: Input, w: int, layout: Layout, rule: Rule, out: Output) -> None:
    """Rows go in batches whose activations fit the L3 cache, each by the kernel that suits its size."""
    if _floats_pay(layout, rule, x.count):
        _add_floats(job, x, w, layout, out)
        return
    batch = PREPARED_BYTES // (layout.padded_columns * (4 if rule == "float" else 2))
    batch = max(12, batch // 96 * 96 or batch)  # whole tiles, of either kernel
    for first in range(0, x.count, batch):
        count = min(batch, x.count - first)
        looked_up = _looked_up(layout, rule, count)
        for add, start, rows in (_add_tables, 0, looked_up), (_add_dots, looked_up, count - looked_up):
            if rows:
                add(job, x.part(first + start, rows), w, layout, rule, out.below(first + start))


def _floats_pay(layout: Layout, rule: Rule, count: int) -> bool:
    """With few outputs, it takes longer to round the activations than to decode the weights."""
    most = min(FLOAT_OUTPUTS[rule], OUTPUTS_PER_ROW[rule] * (count - 3))
    return layout.rows <= most and 4 * round_up(layout.rows, PANEL) * layout.columns <= PREPARED_BYTES


def _add_floats(job: Job, x: Input, w: int, layout: Layout, out: Output) -> None:
    panels, stretches = -(-layout.rows // PANEL), -(-layout.columns // STRETCH)
    row_bytes = 4 * STRETCH * stretches + LINE
    floats = Rows(job.workspace("decoded", panels * PANEL * row_bytes), row_bytes)
    arguments = Lookup(*matrix_fields(w, layout), layout.columns, 0, *floats[:2])
    job.add(compiled(packed_floats), arguments, panels * stretches, PANEL * STRETCH, SCRATCH_BYTES)
    add_dense(job, x, floats, (layout.rows, layout.columns), out)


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
    tile = _tile(layout, rule, x.count)
    rows = round_up(x.count, tile.tokens // limbs)
    whole_groups = rule == "int8_per_token" and layout.bits <= 2  # wider codes would overflow int32
    span = layout.group_columns // layout.block if whole_groups else 1
    source = _source(job, x, layout, rule, rows, rows * limbs * padded // layout.block * tile.token_bytes)
    kernel = compiled(prepare.prepare_packed, layout.bits, min(RUN, layout.block), tile.shuffled)
    source = source._replace(tokens=tile.tokens, span=span, crossed=tile.crossed)
    job.add(kernel, source, rows, 16 * limbs * padded, 5 * padded + LINE)

    tiles, band, scratch = -(-layout.rows // (PANEL * tile.panels)), 1, packed.BAND
    if tile.unpacked:
        spread_bytes = _spread_bytes(layout, tile)
        band = max(1, min(BAND_BYTES // (tile.panels * spread_bytes), tiles // (8 * job.threads)))
        scratch += band * tile.panels * spread_bytes
    fields = *out.fields(x.count, layout.rows), *matrix_fields(w, layout)
    arguments = packed.Product(*fields, source.target, span, source.outliers, tiles, band)
    cost = band * tile.panels * max(layout.panel_bytes, PANEL * padded * x.count * limbs // MACS_PER_COST)
    job.add(compiled(packed.packed_product, tile), arguments, -(-tiles // band), cost, scratch)


def _spread_bytes(layout: Layout, tile: Tile) -> int:
    """Of a panel."""
    return layout.groups * packed.SPREAD_HEADER + layout.padded_columns // tile.run * tile.run_bytes


def _tile(layout: Layout, rule: Rule, count: int) -> Tile:
    multiplied = rule == "int8" and layout.block > RUN
    shuffled = layout.signs and layout.bits == 1 and ISA.dot == "pmaddubsw"
    tokens = count * prepare.LIMB_COUNT if rule == "float" else count
    (wide, panels), narrow = TILES.unpacked, layout.rows <= PANEL
    crossed = CROSSES and multiplied and layout.signs and layout.bits == 2
    if (
        tokens >= (CROSSED_TOKENS if crossed else MANY_TOKENS)
        and layout.bits < 8
        and not (shuffled or narrow)
    ):
        panels = max(1, panels // 2) if multiplied else panels  # multipliers need a second set of sums
        tile = Tile(layout.bits, layout.block, multiplied, wide, panels, unpacked=True, crossed=crossed)
        if panels * _spread_bytes(layout, tile) <= MAX_SPREAD_BYTES:
            return tile
    if rule == "float":
        tokens = prepare.LIMB_COUNT
    elif tokens > 4:  # a pass over the weights costs about as much as a token
        tokens = min(4, 3, key=lambda each: -(-count // each) * (each + 1))
    if shuffled:  # four registers of rows
        return Tile(1, layout.block, False, tokens, 4 * LANES // PANEL, shuffled=True)
    panels = 1 if narrow else TILES.streaming[tokens]
    return Tile(layout.bits, layout.block, multiplied, tokens, panels, fives=layout.fives)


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
