"""Turns a product with dense weights into stages of a job."""

from itertools import product
from typing import NamedTuple

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import dense, outer, prepare
from tritwise.backends.cpu.memory import round_up
from tritwise.backends.cpu.operands import Input, Output
from tritwise.backends.cpu.simd.floats import BF16, WIDTH, size_of
from tritwise.backends.cpu.simd.isa import HAS_PAIRS, LANES
from tritwise.backends.cpu.tiles import BAND_BYTES, PREPARED_BYTES, TILES, outer_tokens

FEW_ROWS = 4  # up to here, no choice that orders a sum may depend on their number
SHORT_ROW = 16  # below this many columns, horizontal sums outweigh the products
COLUMNS_PER_ROW = 12  # with fewer for each row of x, they outweigh transposing the weights
MANY_ROWS = 48  # from here on, transposing pays however long the rows are
IN_PLACE_ROWS, IN_PLACE_CHUNK = 36, 16  # for weights that lie along N; each term of a chunk is a stream
SWAPPED_ROWS = 16
MAX_HEIGHT = 516  # rows in a unit, so that their sums stay in the L2 cache
MIN_HEIGHT = 24  # whole tiles, of either kernel


class Method(NamedTuple):
    kernel: int
    form: int  # of the activations, as in `prepare`
    tokens: int  # in a tile
    band: int  # outputs in a unit
    scratch: int
    chunk: int = 0


def add_dense(
    job: Job, x: Input, w: Rows, shape: tuple[int, int], out: Output, batches: int = 1, batch_stride: int = 0
) -> None:
    """Each of the `batches` of weights meets its share of the rows of `x`."""
    (outputs, columns), sharing = shape, x.count // batches
    bare = batches == 1 and not (x.gain or x.signs or out.gate or out.accumulate)
    if (
        bare
        and outputs < dense.BAND
        and sharing >= (SWAPPED_ROWS if w.stride == size_of(w.kind) else MANY_ROWS)
        and outputs < sharing
        and columns >= 4 * SHORT_ROW
    ):
        # The weights are the few rows, and x streams past them without a copy.
        x, w, shape = Input(w, outputs), x.rows, (sharing, columns)
        out = Output(out.rows.transposed(), out.bias.transposed())
    method = _choose(x, w, shape, x.count // batches, job.threads)
    _add_stages(job, method, x, w, shape, out, batches, batch_stride)


def _choose(x: Input, w: Rows, shape: tuple[int, int], rows: int, threads: int) -> Method:
    """The kernel for `rows` rows on one matrix."""
    (outputs, columns), size, few = shape, size_of(w.kind), rows <= FEW_ROWS
    paired = HAS_PAIRS and x.rows.kind == w.kind == BF16 and not (few or x.gain or x.signs)
    sums_pay = few or outputs < dense.BAND or rows < min(MANY_ROWS, columns // COLUMNS_PER_ROW)
    if w.stride == size and columns >= SHORT_ROW and sums_pay:
        tokens = rows if rows in TILES.dense else max(TILES.dense)
        kernel = compiled(dense.dense_product, dense.DenseTile(w.kind, tokens, TILES.dense[tokens], paired))
        form = prepare.PAIRED if paired else prepare.DEALT if w.kind == BF16 else prepare.PLAIN
        return Method(kernel, form, tokens, dense.BAND, dense.SCRATCH_BYTES)

    tokens, along_n = outer_tokens(rows), abs(w.row_stride) <= abs(w.stride)
    in_place = (
        along_n and w.row_stride == size and rows <= (tokens if paired else IN_PLACE_ROWS) and outputs > WIDTH
    )
    paired = paired and not in_place and (w.row_stride if along_n else w.stride) == size
    vectors = max(
        TILES.outer[tokens] * (outputs > WIDTH), WIDTH // LANES
    )  # they are finished WIDTH at a time
    kernel = compiled(outer.outer_product, outer.OuterTile(w.kind, tokens, vectors, paired, in_place))
    # Weights that lie along N are read in long runs, as far as the threads and the cache allow.
    height = round_up(min(MAX_HEIGHT, rows), tokens)
    wanted = min(outputs // (2 * threads), BAND_BYTES // (4 * height)) if along_n else 0
    band, chunk = round_up(max(1, wanted), outer.MAX_OUTPUTS), IN_PLACE_CHUNK if in_place else outer.MAX_CHUNK
    form = prepare.PAIRED if paired else prepare.PLAIN
    return Method(kernel, form, tokens, band, outer.SUMS + 4 * height * band, chunk)


def _add_stages(
    job: Job,
    method: Method,
    x: Input,
    w: Rows,
    shape: tuple[int, int],
    out: Output,
    batches: int,
    batch_stride: int,
) -> None:
    """Prepare as many rows as the L3 cache holds, multiply them, and so on."""
    (outputs, columns), sharing = shape, x.count // batches
    padded = round_up(columns, 32) | 32  # an odd multiple keeps the rows in different cache sets
    most = max(4, min(MAX_HEIGHT, PREPARED_BYTES // (8 * padded)) // 4 * 4)
    ready = job.workspace("prepared", 4 * (min(most, x.count) + method.tokens) * padded)
    together, bands = max(1, most // sharing), -(-outputs // method.band)  # batches in a stage
    for batch, skipped in product(range(0, batches, together), range(0, sharing, most)):
        some, rows = min(together, batches - batch), min(most, sharing - skipped)
        first = batch * sharing + skipped
        source = prepare.Source(*x.rows.below(first), columns, padded, *x[2:], ready, some * rows)
        job.add(
            compiled(prepare.prepare_dense, method.form),
            source,
            some * rows + -rows % method.tokens,
            2 * padded,
        )

        layers = -(-2 * job.threads // (some * bands))  # where the bands are too few to share, rows are cut
        height = min(rows, round_up(-(-rows // layers), MIN_HEIGHT))
        weights = w._replace(address=w.address + batch * batch_stride)
        fields = *out.below(first).fields(some * rows, outputs), *weights, columns, ready, padded
        arguments = dense.DenseProduct(*fields, method.band, rows, height, method.chunk, batch_stride)
        cost = min(outputs, method.band) * columns * max(size_of(w.kind), height // 4)
        job.add(method.kernel, arguments, some * -(-rows // height) * bands, cost, method.scratch)
