"""The five kernels as lists of dispatches. Public calls run them at once, and plans keep them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.matrix import GpuMatrix, Layout
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import SUMMED, by_rows, readable, row_count, split
from tritwise.backends.webgpu.shaders import Operands, Shaders
from tritwise.plan import Gate, Rule

LONG_SUM = 1 << 14  # columns beyond which a GEMM sums in two levels; a GEMV's threads each take fewer
PREPARED_BYTES = 64 << 20
PREPARE_THREADS = 256

Gain = tuple[WebGpuArray, float]  # of an RMS norm, and its eps


def norm(
    shaders: Shaders, x: WebGpuArray, weight: Any, bias: Any, eps: float, center: bool, out: WebGpuArray
) -> Iterator[Dispatch]:
    weight = yield from readable(shaders, weight, out, whole_rows=True)
    bias = yield from readable(shaders, bias, out, whole_rows=True)
    threads, held = tuning.norm(shaders.gpu, x.shape[-1])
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
        product = _Product(shaders, y, weights.shape[-2], accumulate or resumed, gate, weights.shape[:-2])
        reads = {"x": rows, "w": weights, "bias": None if resumed else offsets}
        columns = rows.shape[-1]
        if few or product.rows <= tuning.GEMV_ROWS:
            tile = tuning.dense_gemv(shaders.gpu, product.outputs, columns)
            ragged = columns % (4 * tile.ahead * tile.lanes) != 0
            yield product.gemv("dense_gemv", tile, columns, reads, {}, ragged=ragged)
        else:
            yield product.float_gemm(columns, reads)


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
    bias = yield from readable(shaders, bias, out, whole_rows=True)
    row_bytes = layout.chunks * (256 if rule == "float" else 64)
    params = {"eps": gain[1]} if gain else {}

    def run(x: WebGpuArray, y: WebGpuArray) -> Iterator[Dispatch]:
        count = row_count(x)
        few, floats = count <= tuning.GEMV_ROWS, rule == "float"
        tiles = [tuning.packed_gemv(gpu, len(shard.rows), layout, rule, count) for shard in w.shards]
        fused = count == 1 and _fused_bytes(layout, rule, tiles[0].threads) <= gpu.shared_limit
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
            product = _Product(shaders, outputs_of(y, rows, gate), len(rows), accumulate, gate)
            offsets = None if bias is None else bias[rows.start : rows.stop]
            reads = {**inputs, "codes": codes, "scales": scales, "bias": offsets}
            if few:
                yield product.gemv("packed_gemv", tile, layout.columns, reads, params if fused else {}, **how)
            elif floats:
                yield product.float_gemm(layout.columns, reads, layout)
            else:
                # Short blocks and minimums need more workgroup memory than the largest tile leaves.
                choices = tuning.INT8_TILES[layout.minimums or not layout.paired :]
                yield product.gemm("int8_gemm", choices, layout.columns, reads, **how)

    yield from by_rows(shaders, run, x, out, max(min(PREPARED_BYTES, gpu.binding_limit) // row_bytes, 1))


def normed(shaders: Shaders, x: WebGpuArray, gain: Gain | None) -> Any:
    """Yields the dispatches of an RMS norm into scratch memory, and returns the result."""
    if gain is None:
        return x
    y = WebGpuArray(x.backend, shaders.scratch("normed", x.nbytes), 0, (x.size,), (4,), x.dtype).reshape(
        x.shape
    )
    yield from norm(shaders, x, gain[0], None, gain[1], False, y)
    return y


def outputs_of(out: WebGpuArray, rows: range, gate: Gate | None) -> WebGpuArray:
    """The part of a product's result that some rows of the weights give."""
    return out[..., rows.start // 2 : rows.stop // 2] if gate else out[..., rows.start : rows.stop]


def _fused_bytes(layout: Layout, rule: Rule, threads: int) -> int:
    """Workgroup memory of a GEMV that prepares its own token: that, its lanes' sums and two reductions."""
    return (layout.chunks + 1) * (256 if rule == "float" else 96) + (16 + 4 + 4) * threads


class _Product:
    """One dispatch's share of a product: what `product.wgsl` needs, and how many tiles that makes."""

    def __init__(
        self,
        shaders: Shaders,
        out: WebGpuArray,
        outputs: int,
        accumulate: bool,
        gate: Gate | None,
        batch_shape: tuple[int, ...] = (),
    ) -> None:
        self.shaders, self.out, self.outputs = shaders, out, outputs
        self.batches = batch_shape[0] if batch_shape else 1
        self.rows = row_count(out) // self.batches
        self.epilogue = {"accumulate": accumulate, "gate": gate, "single": row_count(out) == 1}

    def gemv(
        self,
        template: str,
        tile: tuple[int, int, int],
        columns: int,
        reads: Operands,
        params: Any,
        **how: Any,
    ) -> Dispatch:
        threads, lanes, ahead = tile
        tokens = min(tuning.power_of_two(self.rows), tuning.GEMV_TOKENS)
        how |= {"threads": threads, "lanes": lanes, "ahead": ahead, "tokens": tokens}
        long = columns > lanes * LONG_SUM // 8
        return self._dispatch(template, tokens, 4 * threads // lanes, reads, params, long=long, **how)

    def gemm(
        self, template: str, tiles: tuple[tuning.Gemm, ...], columns: int, reads: Operands, **how: Any
    ) -> Dispatch:
        long = columns > LONG_SUM  # takes twice the registers, which the largest tile has not got
        tile = tuning.gemm(self.shaders.gpu, tiles[long:], self.rows, self.outputs, self.batches)
        params = {"columns": columns}
        return self._dispatch(
            template, tile.rows, tile.outputs, reads, params, long=long, **tile._asdict(), **how
        )

    def float_gemm(self, columns: int, reads: dict[str, Any], coding: Layout | None = None) -> Dispatch:
        transposed = tuple(name for name in ("x", "w") if name in reads and _runs_down(reads[name]))
        reads |= {name: reads[name].T for name in transposed}
        how = {"coding": coding, "transposed": transposed, "ragged": columns % 16 != 0}
        return self.gemm("float_gemm", tuning.FLOAT_TILES, columns, reads, **how)

    def _dispatch(
        self, template: str, tile_rows: int, tile_outputs: int, reads: Operands, params: Any, **how: Any
    ) -> Dispatch:
        groups = self.batches * -(-self.rows // tile_rows) * -(-self.outputs // tile_outputs)
        params = {"rows": self.rows, "outputs": self.outputs, **params}
        return self.shaders.dispatch(
            template, groups, reads, {"out": self.out}, params, **self.epilogue, **how
        )


def _runs_down(matrix: WebGpuArray) -> bool:
    """Whether neighbours in memory lie in a column rather than in a row."""
    return matrix.ndim == 2 and matrix.strides[0] == matrix.dtype.itemsize != matrix.strides[1]
