"""Restate a matrix in the levels, groups and scales of a format, without changing any weight."""

from dataclasses import replace
from math import gcd

import numpy as np

from tritwise.coded import CodedMatrix, pack_codes
from tritwise.errors import FormatError
from tritwise.formats.apart import MLX
from tritwise.formats.orders import has_code_three, pieces
from tritwise.formats.record import BINARY, Format
from tritwise.scales import bits_of, cast_exactly


def fit(matrix: CodedMatrix, target: Format) -> CodedMatrix:
    """The argument of `target.pack`, or a FormatError that says what stands in the way."""
    if rule := target.misfit(matrix.shape):
        raise FormatError(rule)
    if not target.levels:
        raise FormatError(f"{target.name} can be read but not written")
    if isinstance(target, MLX):
        return _fit_mlx(matrix, target)
    return _keep_codes(matrix, target) or _from_weights(matrix, target)


def _fit_mlx(matrix: CodedMatrix, target: MLX) -> CodedMatrix:
    """MLX has a bias, several widths of code and several sizes of group, so it holds nearly any matrix."""
    sizes = [size for size in target.groups if gcd(matrix.columns, matrix.group_size) % size == 0]
    if sizes and (matrix.minimums is None or matrix.zero == 0):
        fitted = matrix.regroup(sizes[0])
    else:
        levels = BINARY if matrix.bits == 1 else target.levels
        fitted = _from_weights(matrix, replace(target, group=target.groups[-1], levels=levels))
    if (
        float(np.abs(fitted.scales).max()) * max(fitted.zero, fitted.coding.stride)
        > np.finfo("f4").max.item()
    ):
        raise FormatError("The scales are so large that mlx's would overflow float32")
    return fitted


def _group_size(matrix: CodedMatrix, target: Format) -> int:
    return target.group if isinstance(target.group, int) else matrix.columns


def _keep_codes(matrix: CodedMatrix, target: Format) -> CodedMatrix | None:
    """The usual case, in which codes and scales carry over as they are."""
    bits, size = 1 if target.levels == BINARY else 2, _group_size(matrix, target)
    if matrix.bits > bits or matrix.zero != 1 or matrix.minimums is not None:
        return None
    if matrix.bits == 2 and 2 not in target.levels and has_code_three(matrix.codes):
        return None
    fine = _split(matrix, size)
    scales = fine.scales[:, :: -(-size // fine.group_size)]
    shared = scales[:1] if target.group == "tensor" else scales
    if (shared[:, np.arange(0, fine.columns, fine.group_size) // size] != fine.scales).any():
        return None
    cast = cast_exactly(scales, target.scale_type)
    return None if cast is None else replace(fine, scales=cast, group_size=size).widen(bits, 1)


def _split(matrix: CodedMatrix, size: int) -> CodedMatrix:
    """In groups that each lie inside one group of `size`."""
    if size == matrix.columns:
        return matrix
    return matrix.regroup(size if matrix.group_size == matrix.columns else gcd(size, matrix.group_size))


def _from_weights(matrix: CodedMatrix, target: Format) -> CodedMatrix:
    """Find new codes and scales: each group's scale is its smallest magnitude other than zero."""
    rows, columns = matrix.shape
    bits, size = 1 if target.levels == BINARY else 2, _group_size(matrix, target)
    parts = list(pieces(rows, 4 * columns))
    exact = np.float32 if matrix.minimums is None and matrix.scales.dtype == np.float16 else np.float64

    def groups(part: slice) -> np.ndarray:
        return matrix[part].dequantize(exact).reshape(-1, columns // size, size)

    scales, codes = np.empty((rows, columns // size)), np.empty((rows, -(-columns * bits // 8)), np.uint8)
    if target.group == "tensor":
        scales[:] = _smallest(np.concatenate([_smallest(groups(part)) for part in parts]).reshape(1, -1))
    for part in parts:
        weights = groups(part)
        if target.group != "tensor":
            scales[part] = _smallest(weights)
        scale = scales[part, :, None].astype(exact)
        with np.errstate(over="ignore"):
            fits = np.logical_or.reduce([weights == level * scale for level in target.levels])
        if not fits.all():
            row, group, column = np.argwhere(~fits)[0]
            place = f"[{part.start + row}, {group * size + column}]"
            raise FormatError(_clash(target, place, weights[row, group, column], scale[row, group, 0]))
        found = (weights >= 0).view(np.uint8)
        if bits == 2:
            found = found + (weights > 0).view(np.uint8) + (weights > scale).view(np.uint8)
        codes[part] = pack_codes(found.reshape(-1, columns), bits)
    return CodedMatrix(codes, _cast_scales(scales, target), columns, bits, 1, size)


def _smallest(weights: np.ndarray) -> np.ndarray:
    """The least magnitude other than zero along the last axis. In bits, less one, zero wraps to the top."""
    return ((bits_of(np.abs(weights)) - 1).min(axis=-1) + np.uint8(1)).view(weights.dtype)


def _clash(target: Format, place: str, weight: float, scale: float) -> str:
    scope = f"{target.group} weights" if isinstance(target.group, int) else target.group
    levels = ", ".join(f"{level:+}" if level else "0" for level in target.levels)
    return (
        f"Weight {place} is {weight:.9g} and would share a scale of {scale:.9g}, "
        f"but {target.name} holds only {levels} times one scale per {scope}"
    )


def _cast_scales(scales: np.ndarray, target: Format) -> np.ndarray:
    cast = cast_exactly(scales, target.scale_type)
    if cast is None:
        with np.errstate(over="ignore", under="ignore"):
            lost = scales[scales.astype(target.scale_type) != scales][0]
        kind = np.dtype(target.scale_type)
        raise FormatError(f"The scale {lost:.9g} is not a {kind} value, as those of {target.name} must be")
    return cast
