"""The five kernels as lists of dispatches. Public calls run them at once, and plans keep them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.matrix import GpuMatrix, Layout
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import SUMMED, by_rows, readable, row_count, split
from tritwise.backends.webgpu.product import Product
from tritwise.backends.webgpu.shaders import Operands, Shaders
from tritwise.plan import Gate, Rule

PREPARED_BYTES = 64 << 20
PREPARE_THREADS = 256

Gain = tuple[WebGpuArray, float]  # of an RMS norm, and its eps


def norm(
    shaders: Shaders, x: WebGpuArray, weight: Any, bias: Any, eps: float, center: bool, out: WebGpuArray
) -> Iterator[Dispatch]:
    weight = yield from readable(shaders, weight, out, whole_rows=True)
    bias = yield from readable(shaders, bias, out, whole_rows=True)
    threads, held = tuning.norm(x.shape[-1])
    params = {"eps": min(eps, float(np.finfo(np.float32).max))}

    def run(rows: WebGpuArray, y: WebGpuArray) -> Iterator[Dispatch]:
        reads = {"x": None if rows is y else rows, "weight": weight, "bias": bias}
        yield shaders.dispatch(
            "norm", row_count(y), reads, {"out": y}, params, threads=threads, held=held, center=center
        )

    in_place = (x.buffer, x.offset, x.strides) == (out.buffer, out.offset, out.strides)
    yield from by_rows(shaders, run, out if in_place else x, out)


def dense_linear(
    shaders: Shaders,
    x: WebGpuArray,
    w: WebGpuArray,
    bias: Any,
    out: WebGpuArray,
    accumulate: bool = False,
    gate: Gate | None = None,
) -> Iterator[Dispatch]:
    """out = x @ w.T + bias, added to `out` or gated. A gated product must not need splitting along N or K."""
    x = yield from readable(shaders, x, out)
    w = yield from readable(shaders, w, out)
    bias = yield from readable(shaders, bias, out)
    few = (x.shape[1] if w.ndim == 3 else row_count(x)) <= tuning.GEMV_TOKENS
    if w.ndim == 3:
        x, out = (each.reshape(len(w), -1, *each.shape[1:]) for each in (x, out))
    lead = list(range(x.ndim - 1))
    operands = (
        (x, [*lead, SUMMED]),
        (w, [*lead[: w.ndim - 2], "n", SUMMED]),
        (bias, ["n"]),
        (out, [*lead, "n"]),
    )
    for rows, weights, offsets, y, resumed in split(shaders.gpu.binding_limit, *operands):
        reads = {"x": rows, "w": weights, "bias": None if resumed else offsets}
        *batches, outputs, columns = weights.shape
        product = Product(shaders, reads, y, outputs, columns, accumulate or resumed, gate, *batches)
        yield product.dense_gemv() if few or product.rows <= tuning.GEMV_ROWS else product.float_gemm()


def packed_linear(
    shaders: Shaders,
    x: WebGpuArray,
    w: GpuMatrix,
    bias: Any,
    rule: Rule,
    out: WebGpuArray,
    accumulate: bool = False,
    gate: Gate | None = None,
    gain: Gain | None = None,
) -> Iterator[Dispatch]:
    """The same for packed weights, after an RMS norm if there is a `gain`."""
    gpu, layout = shaders.gpu, w.layout
    if rule == "float":
        shaders = shaders.baking(False)  # see `level` in packed_gemv.wgsl
    bias = yield from readable(shaders, bias, out, whole_rows=True)
    row_bytes = layout.chunks * (256 if rule == "float" else 64)
    params = {"eps": gain[1]} if gain else {}

    def run(x: WebGpuArray, y: WebGpuArray) -> Iterator[Dispatch]:
        count = row_count(x)
        few, floats = count <= tuning.GEMV_ROWS, rule == "float"
        tiles = [tuning.packed_gemv(gpu, len(shard.rows), layout, rule, count) for shard in w.shards]
        fused = count == 1 and _fused_bytes(layout, rule, max(tiles).threads) <= gpu.shared_limit
        block_units = 1 if few or not layout.paired else 2
        how = {"coding": layout, "rule": rule, "fused": fused, "planar": few, "block_units": block_units}
        inputs: Operands = {"x": x, "gain": gain[0] if gain else None}
        if floats and not few:
            inputs = {"x": (yield from normed(shaders, x, gain))}
        elif not fused:
            sizes = {"values": row_bytes, "steps": 32 * layout.chunks, "factors": 4}
            prepared = {name: shaders.scratch(name, count * size) for name, size in sizes.items()}
            yield shaders.dispatch(
                "prepare_rows", count, inputs, prepared, params, threads=PREPARE_THREADS, **how
            )
            inputs = prepared

        for (rows, codes, scales), tile in zip(w.shards, tiles, strict=True):
            offsets = None if bias is None else bias[rows.start : rows.stop]
            reads = {**inputs, "codes": codes, "scales": scales, "bias": offsets}
            part = outputs_of(y, rows, gate)
            product = Product(shaders, reads, part, len(rows), layout.columns, accumulate, gate)
            if few:
                yield product.packed_gemv(tile, params, **how)
            else:
                yield product.float_gemm(layout) if floats else product.int8_gemm(**how)

    yield from by_rows(shaders, run, x, out, max(min(PREPARED_BYTES, gpu.binding_limit) // row_bytes, 1))


def normed(shaders: Shaders, x: WebGpuArray, gain: Gain | None) -> Any:
    """Yields the dispatches of an RMS norm into scratch memory, and returns the result."""
    if gain is None:
        return x
    y = shaders.scratch_like("normed", x)
    yield from norm(shaders, x, gain[0], None, gain[1], False, y)
    return y


def outputs_of(out: WebGpuArray, rows: range, gate: Gate | None) -> WebGpuArray:
    """The part of a product's result that some rows of the weights give."""
    return out[..., rows.start // 2 : rows.stop // 2] if gate else out[..., rows.start : rows.stop]


def _fused_bytes(layout: Layout, rule: Rule, threads: int) -> int:
    """Workgroup memory of a GEMV that prepares its own token: that, its lanes' sums and two reductions."""
    return (layout.chunks + 1) * (256 if rule == "float" else 96) + (16 + 4 + 4) * threads
