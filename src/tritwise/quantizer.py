"""Float matrices to ternary or 1-bit codes: exactly where they have that form, else by mean magnitude."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.coded import MIN_GROUP, CodedMatrix, pack_codes
from tritwise.errors import ArgumentError, DTypeError, ShapeError
from tritwise.formats.orders import pieces
from tritwise.scales import bits_of, merge_groups, narrowest

KINDS = {"ternary": 2, "binary": 1}
HALF_TOLERANCE = 0.01  # float16 errs by more than this only on overflow, or below 3e-6
BITNET_SMALLEST_SCALE = 1e-5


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
        return (exact and _with_one_scale(exact)) or _by_tensor_mean(weights, bits, 0.0)
    if exact is not None:
        return exact
    rounded = _round(weights, bits, size, _group_means(weights, size))
    if group_size is None:
        return rounded
    with np.errstate(over="ignore", under="ignore"):
        halves = rounded.scales.astype(np.float16)
        close = np.abs(halves - rounded.scales) <= HALF_TOLERANCE * rounded.scales
    return replace(rounded, scales=halves) if close.all() else rounded


def ternarize_master(weights: np.ndarray) -> CodedMatrix:
    """What BitNet's forward pass makes of its master weights."""
    return _by_tensor_mean(weights, 2, BITNET_SMALLEST_SCALE)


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
    """As float16, bfloat16 or float32."""
    try:
        array = np.asarray(matrix)
    except (TypeError, ValueError):
        raise DTypeError("The matrix must be an array of real numbers.") from None
    if array.dtype.kind not in "fiub" and array.dtype != bfloat16:
        raise DTypeError(f"The matrix must be an array of real numbers, not {array.dtype}.")
    if array.ndim != 2 or not array.size:
        raise ShapeError(f"The matrix has shape {array.shape}, but must be [N, K] and not empty.")
    with np.errstate(over="ignore"):
        return array if array.dtype in (np.float16, bfloat16) else array.astype(np.float32, copy=False)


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


def _pieces(weights: np.ndarray) -> Iterator[slice]:
    return pieces(len(weights), 2 * weights.shape[1])


def _per_weight(values: np.ndarray, size: int, columns: int) -> np.ndarray:
    return values if size == columns else np.repeat(values, size, axis=1)[:, :columns]


def _codes(positive: np.ndarray, nonzero: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return pack_codes(positive, 1)
    above = (positive & nonzero).view(np.uint8)
    return pack_codes(above + above + (~nonzero).view(np.uint8), 2)


def _exactly(weights: np.ndarray, bits: int, size: int) -> CodedMatrix | None:
    """Works on the floats' bits, whose order is that of their magnitudes. Gives up at the first misfit."""
    rows, columns = weights.shape
    raw, starts = bits_of(weights), np.arange(0, columns, size)
    largest, infinity = np.iinfo(raw.dtype).max >> 1, bits_of(np.array(np.inf, weights.dtype))
    codes = np.empty((rows, -(-columns * bits // 8)), np.uint8)
    tops = np.empty((rows, len(starts)), raw.dtype)
    for part in _pieces(weights):
        magnitudes = raw[part] & largest
        tops[part] = np.maximum.reduceat(magnitudes, starts, axis=1)
        at_top, nonzero = magnitudes == _per_weight(tops[part], size, columns), magnitudes != 0
        if not (at_top if bits == 1 else at_top | ~nonzero).all() or tops[part].max() >= infinity:
            return None
        codes[part] = _codes(raw[part] <= largest, nonzero, bits)
    scales = tops.view(weights.dtype)
    scales = scales if scales.dtype == np.float16 else narrowest(scales.astype(np.float32))
    return CodedMatrix(codes, scales, columns, bits, 1, size)


def _with_one_scale(matrix: CodedMatrix) -> CodedMatrix | None:
    """Ternary rows of zeros can take any scale."""
    top = matrix.scales.max()
    if not np.isin(matrix.scales, (top, 0) if matrix.bits == 2 else top).all():
        return None
    return replace(matrix, scales=np.full_like(matrix.scales, top))


def _magnitudes(weights: np.ndarray, part: slice) -> np.ndarray:
    magnitudes = np.abs(weights[part].astype(np.float32, copy=False))
    if not np.isfinite(magnitudes.max()):
        row, column = np.argwhere(~np.isfinite(magnitudes))[0]
        row += part.start
        raise ArgumentError(
            f"Weight [{row}, {column}] is {weights[row, column]}, but weights must be finite in float32."
        )
    return magnitudes


def _group_means(weights: np.ndarray, size: int) -> np.ndarray:
    columns = weights.shape[1]
    starts = np.arange(0, columns, size)
    counts = np.diff(starts, append=columns)
    scales = np.empty((len(weights), len(starts)), np.float32)
    for part in _pieces(weights):
        scales[part] = np.add.reduceat(_magnitudes(weights, part).astype(np.float64), starts, axis=1) / counts
    return scales


def _by_tensor_mean(weights: np.ndarray, bits: int, smallest: float) -> CodedMatrix:
    total = sum(_magnitudes(weights, part).sum(dtype=np.float64) for part in _pieces(weights))
    scales = np.full((len(weights), 1), max(total / weights.size, smallest), np.float32)
    return _round(weights, bits, weights.shape[1], scales)


def _round(weights: np.ndarray, bits: int, size: int, scales: np.ndarray) -> CodedMatrix:
    """Ternary ties go to zero, which is even; a binary zero goes to +1."""
    rows, columns = weights.shape
    codes = np.empty((rows, -(-columns * bits // 8)), np.uint8)
    for part in _pieces(weights):
        values = weights[part].astype(np.float32, copy=False)
        nonzero = np.abs(values) > _per_weight(scales[part] / 2, size, columns)
        codes[part] = _codes(values >= 0, nonzero, bits)
    return CodedMatrix(codes, scales, columns, bits, 1, size)
