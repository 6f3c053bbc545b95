"""The kernels of training: master weights rounded by a `Recipe`, and the operands of a backward pass.

Floats are contiguous [N, K], in any float type; scales are float32 [N, groups].
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel, compiled
from tritwise.backends.cpu.job import Job, operand
from tritwise.backends.cpu.kernels.matrix import LINE, MATRIX_FIELDS, code_word, group_header
from tritwise.backends.cpu.memory import Buffer, address_of
from tritwise.backends.cpu.packed import matrix_fields
from tritwise.backends.cpu.panels import Layout, Panels, add_recoding, layout_of
from tritwise.backends.cpu.simd.floats import (
    F32,
    KINDS,
    ROUNDER,
    WIDTH,
    load_floats,
    magnitude_bits,
    store_floats,
)
from tritwise.backends.cpu.simd.language import get, inline, joined_record, put, read
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.cpu.simd.vector import (
    Vec,
    convert,
    lane_numbers,
    max_of,
    maximum,
    store,
    sum_of,
    view,
    where_less,
    zeros,
)
from tritwise.backends.recipe import SMALLEST_SCALE, WHOLE, Recipe
from tritwise.machine import get_threads

SMALLEST_PEAK = int(np.float32(1e-5).view(np.int32))  # of a token, as bits
RUN = 64 * WIDTH  # magnitudes that are summed in float32, before the sum goes on in float64


class Floats(NamedTuple):
    source: int
    scales: int
    target: int
    kind: int
    target_kind: int
    rows: int
    columns: int
    group: int


WithPanels: Any = joined_record("WithPanels", [*Floats.__annotations__.items(), *MATRIX_FIELDS])


@inline
def _load(a: Floats, row: int, k: int) -> Vec:
    size = 4 if a.kind == F32 else 2
    return load_floats(a.source + (row * a.columns + k) * size, a.kind, size, a.columns - k)


@inline
def _store(a: Floats, row: int, k: int, values: Vec) -> None:
    size = 4 if a.target_kind == F32 else 2
    store_floats(a.target + (row * a.columns + k) * size, a.target_kind, size, a.columns - k, values)


@inline
def _levels(weights: Vec, scale: float, bits: int) -> Vec:
    one = zeros(int32, 1, 1, WIDTH) + 1
    signs = where_less(weights, 0.0, one - 2, one)
    return (
        signs if bits == 1 else where_less(scale / 2, view(magnitude_bits(weights), float32), signs, one - 1)
    )


def mean_magnitudes() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the mean magnitude of each group to `scales`. A unit is a row."""
        a = read(Floats, arguments)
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


def master_panels(bits: int, stored_bits: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the records of `panels.py`, before any squeezing. A unit is a panel."""
        a = read(WithPanels, arguments)
        for place in range(first * PANEL, end * PANEL):
            row = min(place, a.rows - 1)  # nobody reads the padding's results
            for group in range(a.groups):
                at = a.w + (place // PANEL * a.groups + group) * a.record_bytes + place % PANEL * 4
                scale = get(float32, a.scales + (row * a.groups + group) * 4)
                put(float32, at, scale)
                for k in range(0, a.group_columns, WIDTH):
                    levels = _levels(_load(a, row, group * a.group_columns + k), scale, bits)
                    word = sum_of((levels + 1) >> (2 - stored_bits) << lane_numbers(WIDTH) * stored_bits)
                    if stored_bits == 1:
                        put(uint16, at + a.header_bytes + (k >> 5) * LINE + (k >> 3 & 2), word)
                    else:
                        put(int32, at + a.header_bytes + (k >> 4) * LINE, word)

    return kernel


def master_floats(bits: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write each level times its scale. A unit is a row."""
        a = read(Floats, arguments)
        for row in range(first, end):
            for start in range(0, a.columns, a.group):
                scale = get(float32, a.scales + (row * a.columns + start) // a.group * 4)
                for k in range(start, start + a.group, WIDTH):
                    _store(a, row, k, convert(_levels(_load(a, row, k), scale, bits), float32) * scale)

    return kernel


def token_floats() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the floats that "int8_per_token" makes of each row."""
        a = read(Floats, arguments)
        for row in range(first, end):
            peaks = zeros(int32, 1, 1, WIDTH) + SMALLEST_PEAK
            for k in range(0, a.columns, WIDTH):
                peaks = maximum(peaks, magnitude_bits(_load(a, row, k)))
            scale = 127.0 / view(zeros(int32, 1, 1, WIDTH) + max_of(peaks), float32)
            for k in range(0, a.columns, WIDTH):
                _store(a, row, k, (_load(a, row, k) * scale + ROUNDER - ROUNDER) / scale)

    return kernel


def panel_floats(bits: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        """Write the weights of 1- or 2-bit panels that have no minimums. A unit is a panel."""
        a = read(WithPanels, arguments)
        words = a.group_columns * bits >> 5
        for panel in range(first, end):
            for group in range(a.groups):  # scratch gets float32 scales and plain words
                record, at = a.w + (panel * a.groups + group) * a.record_bytes, group * (1 + words) * LINE
                store(scratch + at, group_header(a, record, 0))
                for word in range(words):
                    store(scratch + at + (1 + word) * LINE, code_word(a, record, word))
            for row in range(panel * PANEL, min((panel + 1) * PANEL, a.rows)):
                for group in range(a.groups):
                    at, start = (
                        scratch + group * (1 + words) * LINE + row % PANEL * 4,
                        group * a.group_columns,
                    )
                    scale = get(float32, at)
                    for k in range(0, min(a.group_columns, a.columns - start), WIDTH):
                        bit = k * bits
                        codes = get(int32, at + (1 + (bit >> 5)) * LINE) >> (bit & 31)
                        levels = (codes >> lane_numbers(WIDTH) * bits & (1 << bits) - 1) * (3 - bits) - a.zero
                        _store(a, row, start + k, convert(levels, float32) * scale)

    return kernel


def _floats(shape: tuple[int, ...], groups: int, source: np.dtype | None, target: np.dtype | None) -> Floats:
    kinds = (F32 if dtype is None else KINDS[dtype] for dtype in (source, target))
    return Floats._make((*map(operand, range(3)), *kinds, *shape, shape[1] // groups))


@lru_cache(256)
def _row_job(kernel: int, threads: int, *form: Any) -> Job:
    job, arguments = Job(threads), _floats(*form)
    job.add(kernel, arguments, arguments.rows, 4 * arguments.columns)
    return job.finish()


def _by_rows(kernel: int, source: np.ndarray, scales: np.ndarray | None, target: np.ndarray) -> None:
    groups, scales_at = (1, 0) if scales is None else (scales.shape[1], address_of(scales))
    job = _row_job(kernel, get_threads(), source.shape, groups, source.dtype, target.dtype)
    job.run(address_of(source), scales_at, address_of(target))


@lru_cache(256)
def _packing_job(layout: Layout, bits: int, dtype: np.dtype, threads: int) -> Job:
    job, records = Job(threads), layout.panels * layout.groups
    plain = job.workspace("plain", records * layout.plain_bytes) if layout.fives else operand(2)
    floats = _floats((layout.rows, layout.columns), layout.groups, dtype, None)
    arguments = WithPanels(*floats, *matrix_fields(plain, layout))._replace(record_bytes=layout.plain_bytes)
    job.add(compiled(master_panels, bits, layout.bits), arguments, layout.panels, 4 * PANEL * layout.columns)
    if layout.fives:
        add_recoding(job, layout, plain, operand(2), records, squeezing=True, cost=layout.plain_bytes)
    return job.finish()


@lru_cache(256)
def _unpacking_job(layout: Layout, dtype: np.dtype, threads: int) -> Job:
    job, floats = Job(threads), _floats((layout.rows, layout.columns), layout.groups, None, dtype)
    arguments = WithPanels(*floats, *matrix_fields(operand(0), layout))
    cost, scratch = 4 * PANEL * layout.columns, layout.groups * (LINE + layout.plain_bytes)
    job.add(compiled(panel_floats, layout.bits), arguments, -(-layout.rows // PANEL), cost, scratch)
    return job.finish()


def quantize(weights: np.ndarray, recipe: Recipe) -> tuple[Panels, np.ndarray]:
    """The packed matrix, and its scales."""
    coding = recipe.coding(weights.shape)
    scales = np.empty((len(weights), coding.groups), np.float32)
    _by_rows(compiled(mean_magnitudes), weights, scales, scales)
    if recipe.group == WHOLE:
        scales.fill(np.add.reduce(scales, None, np.float64) / len(scales))
    np.maximum(scales, SMALLEST_SCALE, out=scales)
    if recipe.half:
        with np.errstate(all="ignore"):
            scales[:] = scales.astype(np.float16)
    layout = layout_of(coding, False)
    buffer = Buffer(nbytes := layout.panels * layout.panel_bytes)
    job = _packing_job(layout, recipe.bits, weights.dtype, get_threads())
    job.run(address_of(weights), address_of(scales), buffer.address)
    return Panels(coding, nbytes, layout, buffer), scales


def round_weights(weights: np.ndarray, scales: np.ndarray, bits: int, out: np.ndarray) -> None:
    """The floats that `quantize` stands for, given its scales."""
    _by_rows(compiled(master_floats, bits), weights, scales, out)


def round_tokens(x: np.ndarray, out: np.ndarray) -> None:
    _by_rows(compiled(token_floats), x, None, out)


def dequantize(w: Panels, out: np.ndarray) -> None:
    """For codes of 1 or 2 bits, without minimums."""
    _unpacking_job(w.layout, out.dtype, get_threads()).run(w.buffer.address, 0, address_of(out))
