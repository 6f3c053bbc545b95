"""Layer norm and RMS norm, as dispatches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import by_rows, readable, row_count
from tritwise.backends.webgpu.shaders import Shaders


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
