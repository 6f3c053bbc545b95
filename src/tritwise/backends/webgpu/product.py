"""One dispatch of a matrix product: its tile, and what `product.wgsl` needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.matrix import Layout
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import row_count
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.plan import Gate

# Columns of one thread beyond which it sums in two levels. A GEMM pays for that with registers.
LONG_GEMV = 1 << 11
LONG_GEMM = 1 << 14


@dataclass(frozen=True)
class Product:
    shaders: Shaders
    reads: Mapping[str, Any]
    out: WebGpuArray
    outputs: int  # N
    columns: int  # K
    accumulate: bool
    gate: Gate | None
    batches: int = 1

    @property
    def rows(self) -> int:
        """Of one batch."""
        return row_count(self.out) // self.batches

    def dense_gemv(self, params: Mapping[str, float]) -> Dispatch:
        transposed = _runs_down(self.reads["w"])
        tile = tuning.dense_gemv(self.shaders.gpu, self.outputs, self.columns, transposed)
        ragged = self.columns % (4 * tile.batch * tile.lanes) != 0
        return self._gemv("dense_gemv", tile, params, ragged=ragged, transposed=transposed)

    def packed_gemv(self, tile: tuning.Gemv, params: Mapping[str, float], **preparation: Any) -> Dispatch:
        return self._gemv("packed_gemv", tile, {**params, "exponent_bits": 0x7F800000}, **preparation)

    def float_gemm(self, coding: Layout | None = None) -> Dispatch:
        turned = {name: self.reads[name].T for name in ("x", "w") if _runs_down(self.reads.get(name))}
        constants = {"coding": coding, "transposed": tuple(turned), "ragged": self.columns % 16 != 0}
        return self._gemm("float_gemm", tuning.FLOAT_TILES, {**self.reads, **turned}, False, constants)

    def int8_gemm(self, **preparation: Any) -> Dispatch:
        coding = preparation["coding"]
        lean = coding.minimums or not coding.paired  # either takes more workgroup memory
        return self._gemm("int8_gemm", tuning.INT8_TILES, self.reads, lean, preparation)

    def _gemv(self, template: str, tile: tuning.Gemv, params: Any, **constants: Any) -> Dispatch:
        tokens = min(tuning.power_of_two(self.rows), tuning.GEMV_TOKENS)
        constants |= {**tile._asdict(), "tokens": tokens, "long": self.columns > tile.lanes * LONG_GEMV}
        return self._dispatch(template, tokens, 4 * tile.threads // tile.lanes, self.reads, params, constants)

    def _gemm(self, template: str, tiles: Any, reads: Any, lean: bool, constants: Any) -> Dispatch:
        long = self.columns > LONG_GEMM
        tile = tuning.gemm(self.shaders.gpu, tiles, self.rows, self.outputs, self.batches, lean or long)
        constants = {**constants, **tile._asdict(), "long": long}
        return self._dispatch(template, tile.rows, tile.outputs, reads, {"columns": self.columns}, constants)

    def _dispatch(
        self, template: str, tile_rows: int, tile_outputs: int, reads: Any, params: Any, constants: Any
    ) -> Dispatch:
        groups = self.batches * -(-self.rows // tile_rows) * -(-self.outputs // tile_outputs)
        params = {"rows": self.rows, "outputs": self.outputs, **params}
        epilogue = {"accumulate": self.accumulate, "gate": self.gate, "single": row_count(self.out) == 1}
        return self.shaders.dispatch(
            template, groups, reads, {"out": self.out}, params, **epilogue, **constants
        )


def _runs_down(matrix: WebGpuArray | None) -> bool:
    """Whether neighbours in memory lie in a column rather than in a row."""
    if matrix is None or matrix.ndim != 2:
        return False
    return matrix.strides[0] == matrix.dtype.itemsize != matrix.strides[1]
