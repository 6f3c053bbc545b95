"""Exact changes to the scales of a matrix."""

from dataclasses import replace

import numpy as np

from tritwise.coded import CodedMatrix

PROBE_ROWS = 4


def bits_of(values: np.ndarray) -> np.ndarray:
    """Floats as unsigned integers, which NumPy compares far faster than 16-bit floats."""
    return values.view(f"u{values.itemsize}")


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        return bool((bits_of(values) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(values).all())


def cast_exactly(values: np.ndarray, dtype: type) -> np.ndarray | None:
    """`values` as `dtype`, or None if that would change any."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", under="ignore"):
        cast: np.ndarray = values.astype(dtype)
    return cast if np.array_equal(cast, values) else None


def narrowest(values: np.ndarray) -> np.ndarray:
    """float16 if that holds `values` exactly, and otherwise float32."""
    halves = cast_exactly(values, np.float16)
    return values.astype(np.float32, copy=False) if halves is None else halves


def merge_groups(matrix: CodedMatrix) -> CodedMatrix:
    """Join neighbouring groups wherever every row repeats its scale, since large groups run faster.

    `regroup` undoes this bit for bit.
    """
    assert matrix.minimums is None
    scales = bits_of(matrix.scales)
    for rows in (scales[:PROBE_ROWS], scales):
        changes = np.flatnonzero((rows[:, 1:] != rows[:, :-1]).any(axis=0)) + 1
        run = int(np.gcd.reduce(changes)) or scales.shape[1]
        if run == 1:
            return matrix
    group_size = min(run * matrix.group_size, matrix.columns)
    return replace(matrix, scales=matrix.scales[:, ::run].copy(), group_size=group_size)
