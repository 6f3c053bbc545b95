"""Float matrices to ternary or 1-bit codes: exactly where they have that form, else by mean magnitude."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.coded import MIN_GROUP, CodedMatrix, pack_codes
from tritwise.errors import ArgumentError, DTypeError, ShapeError
from tritwise.formats.orders import pieces
from tritwise.scales import all_finite, bits_of, merge_groups, narrowest

KINDS = {"ternary": 2, "binary": 1}
HALF_TOLERANCE = 0.01  # float16 errs by more than this only on overflow, or below 3e-6
BITNET_SMALLEST_SCALE = 1e-5
FLOATS = (np.float32, np.float16, bfloat16)
ScaleFor = Callable[[np.ndarray], np.ndarray]  # from mean magnitudes to scales


def quantize_matrix(matrix: Any, kind: str = "ternary", group_size: Any = 128) -> CodedMatrix:
    """Round to the levels of `kind` times the mean magnitude of each group, row (None) or the "tensor".

    A matrix that has this form already is kept exactly. Otherwise groups get float16 scales where
    those are in range, as GGUF types need, and rows and tensors get float32 ones, as in BitNet.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise ArgumentError(f"kind is {kind!r}, but must be 'ternary' or 'binary'.")
    weights, bits = _real_matrix(matrix), KINDS[kind]
    size = _group_size(group_size, weights.shape[1])
    exact = _exactly(weights, bits, size)
    if isinstance(group_size, str):
        return (exact and _with_one_scale(exact)) or _by_tensor_mean(weights, bits)
    if exact is not None:
        return exact
    rounded = _round(weights, bits, size)
    if group_size is None:
        return rounded
    with np.errstate(over="ignore", under="ignore"):
        halves = rounded.scales.astype(np.float16)
        close = np.abs(halves - rounded.scales) <= HALF_TOLERANCE * rounded.scales
    return replace(rounded, scales=halves) if close.all() else rounded


def round_as_trained(weights: np.ndarray, bits: int, group: int, half: bool) -> CodedMatrix:
    """What a training layer makes of its master weights. The arguments are those of its `Recipe`."""

    def settled(means: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scales = np.maximum(means, BITNET_SMALLEST_SCALE).astype(np.float32)
            scales = scales.astype(np.float16) if half else scales
        if not all_finite(scales):
            raise ArgumentError("A scale is too large for float16, so training has diverged.")
        return scales

    rounded = _round(weights, bits, group, settled) if group else _by_tensor_mean(weights, bits, settled)
    return replace(rounded, scales=narrowest(rounded.scales))


def pack_if_low_bit(weights: np.ndarray) -> CodedMatrix | None:
    """The exact 1-bit or ternary form of 16- or 32-bit floats, in the largest groups that allow it."""
    columns = weights.shape[1]
    if _exactly(weights[:1], 2, min(MIN_GROUP, columns)) is None:  # as with any ordinary matrix
        return None
    for size in (128, 64, 32, MIN_GROUP):
        for bits in (1, 2):
            if (exact := _exactly(weights, bits, min(size, columns))) is not None:
                if bits == 2:  # a group of zeros can take any scale, so it need not prevent a merge
                    scales = bits_of(exact.scales)
                    np.copyto(scales, scales.max(axis=1, keepdims=True), where=scales == 0)
                return merge_groups(exact)
    return None


def _real_matrix(matrix: Any) -> np.ndarray:
    try:
        array = np.asarray(matrix)
    except (TypeError, ValueError):
        raise DTypeError("The matrix must be an array of real numbers.") from None
    if array.dtype.kind not in "fiub" and array.dtype != bfloat16:
        raise DTypeError(f"The matrix must be an array of real numbers, not {array.dtype}.")
    if array.ndim != 2 or not array.size:
        raise ShapeError(f"The matrix has shape {array.shape}, but must be [N, K] and not empty.")
    return array


def _group_size(group_size: Any, columns: int) -> int:
    if group_size is None or (isinstance(group_size, str) and group_size == "tensor"):
        return columns
    whole = isinstance(group_size, int | np.integer) and not isinstance(group_size, bool)
    if not whole or group_size < 1 or (group_size % MIN_GROUP and group_size != columns):
        raise ArgumentError(
            f"group_size is {group_size!r}, but must be a positive multiple of {MIN_GROUP}, "
            f"None (a scale per row) or 'tensor'."
        )
    return min(int(group_size), columns)


def _float_type(weights: np.ndarray) -> np.dtype:
    return weights.dtype if weights.dtype in FLOATS else np.dtype(np.float32)


def _pieces(weights: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows, and their contiguous floats. A transposed one is gathered first, and turned in cache."""
    for part in pieces(len(weights), 2 * weights.shape[1]):
        with np.errstate(over="ignore"):
            floats = weights[part].astype(_float_type(weights), copy=not weights.flags.c_contiguous)
        yield part, np.ascontiguousarray(floats)


def _per_weight(values: np.ndarray, size: int, columns: int) -> np.ndarray:
    return values if size == columns else np.repeat(values, size, axis=1)[:, :columns]


def _codes(positive: np.ndarray, nonzero: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return pack_codes(positive, 1)
    above = (positive & nonzero).view(np.uint8)
    return pack_codes(above + above + (~nonzero).view(np.uint8), 2)


def _exactly(weights: np.ndarray, bits: int, size: int) -> CodedMatrix | None:
    """Works on the floats' bits, whose order is that of their magnitudes. Gives up at the first misfit."""
    (rows, columns), dtype = weights.shape, _float_type(weights)
    starts, infinity = np.arange(0, columns, size), bits_of(np.array(np.inf, dtype))
    largest = np.iinfo(infinity.dtype).max >> 1
    codes = np.empty((rows, -(-columns * bits // 8)), np.uint8)
    tops = np.empty((rows, len(starts)), infinity.dtype)
    for part, floats in _pieces(weights):
        magnitudes = bits_of(floats) & largest
        nonzero = magnitudes != 0
        tops[part] = np.maximum.reduceat(magnitudes, starts, axis=1)
        at_top = magnitudes == _per_weight(tops[part], size, columns)
        if not (at_top if bits == 1 else at_top | ~nonzero).all() or tops[part].max() >= infinity:
            return None
        codes[part] = _codes(bits_of(floats) <= largest, nonzero, bits)
    scales = tops.view(dtype)
    scales = scales if scales.dtype == np.float16 else narrowest(scales.astype(np.float32))
    return CodedMatrix(codes, scales, columns, bits, 1, size)


def _with_one_scale(matrix: CodedMatrix) -> CodedMatrix | None:
    """Ternary rows of zeros can take any scale."""
    top = matrix.scales.max()
    if not np.isin(matrix.scales, (top, 0) if matrix.bits == 2 else top).all():
        return None
    return replace(matrix, scales=np.full_like(matrix.scales, top))


@cache
def _every_half() -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _float32(floats: np.ndarray) -> np.ndarray:
    """NumPy's own cast from float16 takes several times as long as a table."""
    if floats.dtype == np.float16:
        return _every_half().take(bits_of(floats), mode="wrap")
    return floats.astype(np.float32, copy=False)


def _sums(weights: np.ndarray, part: slice, magnitudes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of the groups that begin at `starts`, in float64."""
    if not np.isfinite(magnitudes.max()):
        row, column = np.argwhere(~np.isfinite(magnitudes))[0]
        row += part.start
        raise ArgumentError(
            f"Weight [{row}, {column}] is {weights[row, column]}, but weights must be finite in float32."
        )
    return np.add.reduceat(magnitudes.astype(np.float64), starts, axis=1)


def _by_tensor_mean(weights: np.ndarray, bits: int, scale_for: ScaleFor = np.asarray) -> CodedMatrix:
    total = 0.0
    for part, floats in _pieces(weights):
        total += _sums(weights, part, np.abs(_float32(floats)), np.zeros(1, int)).sum()
    return _round(weights, bits, weights.shape[1], scale_for, np.array(total / weights.size))


def _round(
    weights: np.ndarray,
    bits: int,
    size: int,
    scale_for: ScaleFor = np.asarray,
    mean: np.ndarray | None = None,
) -> CodedMatrix:
    """By one `mean`, or each group's own. Ternary ties go to zero, which is even; a binary zero to +1."""
    rows, columns = weights.shape
    starts = np.arange(0, columns, size)
    counts = np.diff(starts, append=columns)
    codes = np.empty((rows, -(-columns * bits // 8)), np.uint8)
    scales = np.empty((rows, len(starts)), np.float32)
    for part, floats in _pieces(weights):
        magnitudes = np.abs(values := _float32(floats))
        scales[part] = scale_for(_sums(weights, part, magnitudes, starts) / counts if mean is None else mean)
        codes[part] = _codes(values >= 0, magnitudes > _per_weight(scales[part] / 2, size, columns), bits)
    return CodedMatrix(codes, scales, columns, bits, 1, size)
