"""What PyTorch's ops need of the CPU beyond the public kernels. CUDA has the same functions.

Weights are contiguous tensors [N, K]; scales are float32 [N, groups]. A kernel's unit is a row.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, int32, uint16
from torch import Tensor

from tritwise.arrays import beside, result, to_host
from tritwise.backends.cpu import panels
from tritwise.backends.cpu.compiler import Kernel, compiled
from tritwise.backends.cpu.job import Job, operand
from tritwise.backends.cpu.memory import ALIGNMENT, Buffer, address_of
from tritwise.backends.cpu.simd.floats import F32, KINDS, WIDTH, load_floats, magnitude_bits, store_floats
from tritwise.backends.cpu.simd.language import get, inline, put, read
from tritwise.backends.cpu.simd.vector import Vec, convert, lane_numbers, sum_of, view, where_less, zeros
from tritwise.backends.recipe import SMALLEST_SCALE, WHOLE, Recipe
from tritwise.coded import CodedMatrix, Coding
from tritwise.machine import get_threads
from tritwise.plan import Rule

RUN = 64 * WIDTH  # magnitudes that are summed in float32, before the sum goes on in float64


class Master(NamedTuple):
    weights: int
    scales: int
    target: int
    kind: int
    target_kind: int
    columns: int
    group: int


@inline
def _load(a: Master, row: int, k: int) -> Vec:
    size = 4 if a.kind == F32 else 2
    return load_floats(a.weights + (row * a.columns + k) * size, a.kind, size, a.columns - k)


@inline
def _levels(weights: Vec, scale: float, bits: int) -> Vec:
    one = zeros(int32, 1, 1, WIDTH) + 1
    signs = where_less(weights, 0.0, one - 2, one)
    return (
        signs if bits == 1 else where_less(scale / 2, view(magnitude_bits(weights), float32), signs, one - 1)
    )


def mean_magnitudes() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the mean magnitude of each group to `scales`."""
        a = read(Master, arguments)
        for row in range(first, end):
            for start in range(0, a.columns, a.group):
                total = 0.0
                for run in range(start, start + a.group, RUN):
                    sums = zeros(float32, 1, 1, WIDTH)
                    for k in range(run, min(run + RUN, start + a.group), WIDTH):
                        sums += view(magnitude_bits(_load(a, row, k)), float32)
                    total += sum_of(sums)
                put(float32, a.scales + (row * a.columns + start) // a.group * 4, total / a.group)

    return kernel


def master_codes(bits: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the codes of a `CodedMatrix`, with rows that are padded to whole runs of WIDTH."""
        a = read(Master, arguments)
        at = a.target + first * ((a.columns + WIDTH - 1) // WIDTH) * 2 * bits
        for row in range(first, end):
            for start in range(0, a.columns, a.group):
                scale = get(float32, a.scales + (row * a.columns + start) // a.group * 4)
                for k in range(start, start + a.group, WIDTH):
                    codes = (_levels(_load(a, row, k), scale, bits) + 1) >> (2 - bits)
                    word = sum_of(codes << lane_numbers(WIDTH) * bits)
                    if bits == 1:
                        put(uint16, at, word)
                    else:
                        put(int32, at, word)
                    at += 2 * bits

    return kernel


def master_floats(bits: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write each level times its scale."""
        a = read(Master, arguments)
        size = 4 if a.target_kind == F32 else 2
        for row in range(first, end):
            for start in range(0, a.columns, a.group):
                scale = get(float32, a.scales + (row * a.columns + start) // a.group * 4)
                for k in range(start, start + a.group, WIDTH):
                    values = convert(_levels(_load(a, row, k), scale, bits), float32) * scale
                    at = a.target + (row * a.columns + k) * size
                    store_floats(at, a.target_kind, size, a.columns - k, values)

    return kernel


@lru_cache(256)
def _job(kernel: int, rows: int, threads: int, *form: int) -> Job:
    job, arguments = Job(threads), Master(operand(0), operand(1), operand(2), *form)
    job.add(kernel, arguments, rows, 4 * arguments.columns)
    return job.finish()


def _run(kernel: int, weights: np.ndarray, scales: np.ndarray, target: np.ndarray) -> None:
    rows, columns = weights.shape
    form = KINDS[weights.dtype], KINDS.get(target.dtype, F32), columns, columns // scales.shape[1]
    _job(kernel, rows, get_threads(), *form).run(address_of(weights), address_of(scales), address_of(target))


def quantize(backend: Any, weight: Tensor, recipe: Recipe) -> tuple[panels.Panels, Tensor]:
    """Master weights as a packed matrix, and its scales."""
    weights = to_host(weight)
    coding = recipe.coding(weights.shape)
    scales = np.empty((len(weights), coding.groups), np.float32)
    _run(compiled(mean_magnitudes), weights, scales, scales)
    with np.errstate(all="ignore"):
        if recipe.group == WHOLE:
            scales[:] = scales.mean(dtype=np.float64)
        np.maximum(scales, SMALLEST_SCALE, out=scales)
    if recipe.half:
        scales = torch.from_numpy(scales).half().float().numpy()
    codes = np.empty((len(weights), -(-weights.shape[1] // WIDTH) * 2 * recipe.bits), np.uint8)
    _run(compiled(master_codes, recipe.bits), weights, scales, codes)
    matrix = CodedMatrix(
        codes[:, : coding.row_bytes], scales, weights.shape[1], recipe.bits, 1, coding.group_size
    )
    return backend.pack(matrix), torch.from_numpy(scales)


def round_operands(
    backend: Any, x: Tensor | None, weight: Tensor | None, scales: Tensor, recipe: Recipe, dtype: torch.dtype
) -> tuple[Any, Any]:
    """The floats that "int8_per_token" makes of contiguous rows, and `quantize` of weights; None of None."""
    rounded_x = rounded_weight = None
    if x is not None:
        values = x.abs().float()
        scale = torch.div(127.0, values.amax(1, keepdim=True).clamp_(min=1e-5))
        rounded_x = torch.mul(x, scale, out=values).round_().div_(scale).to(dtype)
    if weight is not None:
        rounded_weight = torch.empty_like(weight, dtype=dtype)
        _run(compiled(master_floats, recipe.bits), to_host(weight), to_host(scales), to_host(rounded_weight))
    return rounded_x, rounded_weight


def product(
    backend: Any, x: Tensor, w: panels.Panels, bias: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    """x [M, K] @ w.T + bias, as `dtype`."""
    rows = beside(backend, x if x.dtype is dtype else x.float(), "x")
    y = backend.empty((len(rows), w.coding.shape[0]), rows.dtype)
    backend.packed_linear(rows, w, None if bias is None else beside(backend, bias, "bias"), rule, y)
    return result(y, x, None).to(dtype)


def dequantize(backend: Any, w: panels.Panels, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(backend.unpack(w).dequantize()).to(dtype)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """For the products of a backward pass. Without AVX-512, PyTorch's 16-bit ones are many times slower."""
    fast = dtype is torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype if fast else torch.float32


def flatten(w: panels.Panels) -> tuple[list[Tensor], bool, bool]:
    """The memory of a matrix, whether its scales are float16, and a flag for `unflatten`."""
    memory = torch.from_numpy(w.buffer.array) if w.tensor is None else w.tensor
    return [memory], w.layout.scale_bytes == 2 * panels.PANEL, w.layout.signs


def unflatten(buffers: Sequence[Tensor], coding: Coding, signs: bool) -> panels.Panels:
    layout, memory = panels.layout_of(coding), buffers[0].numpy()
    if layout.signs != signs:
        layout = panels.layout_of(coding, True)
    assert memory.shape == (layout.panels * layout.panel_bytes,) and address_of(memory) % ALIGNMENT == 0
    return panels.Panels(coding, len(memory), layout, Buffer(len(memory), within=memory))
