"""Master weights rounded by a `Recipe`.

Weights are contiguous [N, K], in any float type; scales are float32 [N, groups]. A kernel's unit is a row.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel, compiled
from tritwise.backends.cpu.job import Job, operand
from tritwise.backends.cpu.memory import address_of
from tritwise.backends.cpu.simd.floats import F32, KINDS, WIDTH, load_floats, magnitude_bits, store_floats
from tritwise.backends.cpu.simd.language import get, inline, put, read
from tritwise.backends.cpu.simd.vector import Vec, convert, lane_numbers, sum_of, view, where_less, zeros
from tritwise.backends.recipe import SMALLEST_SCALE, WHOLE, Recipe
from tritwise.coded import CodedMatrix
from tritwise.machine import get_threads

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


def quantize(weights: np.ndarray, recipe: Recipe) -> CodedMatrix:
    coding = recipe.coding(weights.shape)
    scales = np.empty((len(weights), coding.groups), np.float32)
    _run(compiled(mean_magnitudes), weights, scales, scales)
    with np.errstate(all="ignore"):
        if recipe.group == WHOLE:
            scales[:] = scales.mean(dtype=np.float64)
        np.maximum(scales, SMALLEST_SCALE, out=scales)
        if recipe.half:
            scales[:] = scales.astype(np.float16)
    codes = np.empty((len(weights), -(-weights.shape[1] // WIDTH) * 2 * recipe.bits), np.uint8)
    _run(compiled(master_codes, recipe.bits), weights, scales, codes)
    return CodedMatrix(
        codes[:, : coding.row_bytes], scales, weights.shape[1], recipe.bits, 1, coding.group_size
    )


def round_weights(weights: np.ndarray, scales: np.ndarray, bits: int, out: np.ndarray) -> None:
    """The floats that `quantize` stands for, given its scales."""
    _run(compiled(master_floats, bits), weights, scales, out)
