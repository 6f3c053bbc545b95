"""Matrix products as dispatches. Public calls run them at once, and plans keep them."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.matrix import GpuMatrix, Layout
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import SUMMED, Axes, by_rows, readable, row_count, split
from tritwise.backends.webgpu.prepare import IDENTITY, Blocks, Transform, transformed
from tritwise.backends.webgpu.product import Product
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.plan import Gate, Rule

PREPARED_BYTES = 64 << 20
PREPARE_THREADS = 256


class Fusion(NamedTuple):
    """What comes before and after a product. Only plans, whose operands need no splitting, use more
    than `accumulate`.
    """

    transform: Transform = IDENTITY
    accumulate: bool = False
    gate: Gate | None = None


PLAIN = Fusion()


def dense_linear(
    shaders: Shaders, x: WebGpuArray, w: WebGpuArray, bias: Any, out: WebGpuArray, fusion: Fusion = PLAIN
) -> Iterator[Dispatch]:
    """out = x @ w.T + bias. Of transforms, this fuses only the norm of a few rows."""
    x = yield from readable(shaders, x, out)
    w = yield from readable(shaders, w, out)
    bias = yield from readable(shaders, bias, out)
    few = (x.shape[1] if w.ndim == 3 else row_count(x)) <= tuning.GEMV_TOKENS
    if w.ndim == 3:
        x, out = (each.reshape(len(w), -1, *each.shape[1:]) for each in (x, out))
    lead = list(range(x.ndim - 1))
    axes: tuple[Axes, ...] = [*lead, SUMMED], [*lead[: w.ndim - 2], "n", SUMMED], ["n"], [*lead, "n"]
    operands = zip((x, w, bias, out), axes, strict=True)
    for rows, weights, offsets, y, resumed in split(shaders.gpu.binding_limit, *operands):
        reads = {"x": rows, "gain": fusion.transform.gain, "w": weights, "bias": None if resumed else offsets}
        *batches, outputs, columns = weights.shape
        product = Product(
            shaders, reads, y, outputs, columns, fusion.accumulate or resumed, fusion.gate, *batches
        )
        if few or tuning.is_gemv(shaders.gpu, product.rows, product.batches * outputs, floats=True):
            yield product.dense_gemv(fusion.transform.params)
        else:
            yield product.float_gemm()


def sharded_dense_linear(
    shaders: Shaders,
    x: WebGpuArray,
    shards: list[tuple[range, WebGpuArray]],
    out: WebGpuArray,
    fusion: Fusion,
) -> Iterator[Dispatch]:
    if len(x) > 1 or fusion.transform.block:
        x = yield from transformed(shaders, x, fusion.transform)
        fusion = fusion._replace(transform=IDENTITY)
    for rows, shard in shards:
        yield from dense_linear(shaders, x, shard, None, _outputs_of(out, rows, fusion.gate), fusion)


def packed_linear(
    shaders: Shaders,
    x: WebGpuArray,
    w: GpuMatrix,
    bias: Any,
    rule: Rule,
    out: WebGpuArray,
    fusion: Fusion = PLAIN,
) -> Iterator[Dispatch]:
    gpu, layout = shaders.gpu, w.layout
    if rule == "float":
        shaders = shaders.baking(False)  # see `level` in packed_gemv.wgsl
    bias = yield from readable(shaders, bias, out, whole_rows=True)

    def run(x: WebGpuArray, y: WebGpuArray) -> Iterator[Dispatch]:
        count = row_count(x)
        few = tuning.is_gemv(gpu, count, w.shards[-1].rows.stop, rule == "float")
        constants: dict[str, Any] = {}
        tiles = [tuning.packed_gemv(gpu, len(shard.rows), layout, rule, count) for shard in w.shards]
        if rule == "float" and not few:
            inputs = {"x": (yield from transformed(shaders, x, fusion.transform))}
        else:
            inputs, constants = yield from _prepare(
                shaders, x, fusion.transform, layout, rule, max(tiles).threads, few
            )
        for (rows, codes, scales), tile in zip(w.shards, tiles, strict=True):
            offsets = None if bias is None else bias[rows.start : rows.stop]
            reads = {**inputs, "codes": codes, "scales": scales, "bias": offsets}
            part = _outputs_of(y, rows, fusion.gate)
            product = Product(shaders, reads, part, len(rows), layout.columns, fusion.accumulate, fusion.gate)
            if few:
                yield product.packed_gemv(tile, fusion.transform.params, **constants)
            else:
                yield product.float_gemm(layout) if rule == "float" else product.int8_gemm(**constants)

    most_rows = min(PREPARED_BYTES, gpu.binding_limit) // (layout.chunks * _chunk_bytes(rule))
    yield from by_rows(shaders, run, x, out, max(most_rows, 1))


def _prepare(
    shaders: Shaders, x: WebGpuArray, how: Transform, layout: Layout, rule: Rule, threads: int, few: bool
) -> Generator[Dispatch, None, tuple[dict[str, Any], dict[str, Any]]]:
    """Returns what a product reads for its activations, and the constants of `prepare.wgsl`.

    A GEMV of `threads` threads prepares a lone token itself, if its workgroup memory has the room.
    """
    count, limit = row_count(x), shaders.gpu.shared_limit
    if how.block and (rule != "int8" or 4 * (how.block + PREPARE_THREADS) > limit):
        x, how = (yield from transformed(shaders, x, how)), IDENTITY
    constants: dict[str, Any] = {"coding": layout, "rule": rule, "planar": few}
    constants |= {"normed": how.eps is not None, "block_units": 1 if few or not layout.paired else 2}
    inputs = {"x": x, "gain": how.gain}

    # Besides the token and its steps, a thread needs a sum for its lane and room in two reductions.
    spare = limit - (layout.chunks + 1) * (_chunk_bytes(rule) + 32 * (rule != "float")) - 24 * threads
    if count == 1 and spare >= (4 * 64 * layout.chunks if how.block else 0):
        rotation = how.block and Blocks(how.block, 64 * layout.chunks)
        return inputs, {**constants, "fused": True, "rotation": rotation}

    sizes = {"values": layout.chunks * _chunk_bytes(rule), "steps": 32 * layout.chunks, "factors": 4}
    prepared = {name: shaders.scratch(name, count * size) for name, size in sizes.items()}
    rotation = Blocks.short(how.block) if how.block else None
    shares = -(-layout.columns // rotation.segment) if rotation else 1
    constants |= {"fused": False, "rotation": rotation}
    tile = {"threads": 64 if rotation else PREPARE_THREADS, "shares": shares}
    yield shaders.dispatch("prepare_rows", count * shares, inputs, prepared, how.params, **constants, **tile)
    return prepared, constants


def _chunk_bytes(rule: Rule) -> int:
    return 256 if rule == "float" else 64


def _outputs_of(out: WebGpuArray, rows: range, gate: Gate | None) -> WebGpuArray:
    """The part of a product's result that some rows of the weights give."""
    return out[..., rows.start // 2 : rows.stop // 2] if gate else out[..., rows.start : rows.stop]
