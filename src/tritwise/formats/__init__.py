"""Byte layouts to and from `CodedMatrix`. Both directions keep every weight exactly, or refuse."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.coded import CodedMatrix
from tritwise.errors import ArgumentError, DTypeError, FormatError, ShapeError
from tritwise.formats.apart import MLX
from tritwise.formats.fitting import fit
from tritwise.formats.record import Encoded, Format, Shape
from tritwise.formats.table import FORMATS
from tritwise.scales import all_finite, narrowest

__all__ = ["FORMATS", "Format", "decode", "encode"]

SAMPLE_WEIGHTS = 1 << 20  # a refusal names other formats only if it can try them this cheaply


def decode(
    data: Any, format: str, shape: Any, scales: Any = None, biases: Any = None, bits: int | None = None
) -> CodedMatrix:
    """Read a matrix of `shape` (N, K). The result may share memory with the arguments."""
    record, shape, data = _find(format), _shape(shape), _bytes(data)
    if rule := record.misfit(shape):
        raise ShapeError(f"{rule}. The shape is (N, K), outputs first.")
    if isinstance(record, MLX):
        record = _with_bits(record, bits, len(data), shape)
    elif bits is not None:
        raise ArgumentError(f"bits= is for mlx only; {record.name} has one width of code.")
    apart = {}
    for name, values in (("scales", scales), ("biases", biases)):
        if (values is None) == (name in record.apart):
            rule = f"keeps its {name} apart: pass" if values is None else f"has no {name} apart: leave out"
            raise ArgumentError(f"{record.name} {rule} {name}=.")
        if values is not None:
            apart[name] = _floats(values, name)
    if len(data) != record.nbytes(shape):
        raise FormatError(
            f"The data has {len(data)} bytes, but {record.name} of shape {shape} "
            f"takes exactly {record.nbytes(shape)}."
        )
    matrix = record.unpack(data, shape, **apart)
    for values in (matrix.scales, matrix.minimums):
        if values is not None and not all_finite(values):
            row, group = np.argwhere(~np.isfinite(values))[0]
            raise FormatError(
                f"Row {row} has a scale of {values[row, group]}, but scales must be finite: "
                f"the data is damaged, or is not {record.name}."
            )
    return matrix


def encode(matrix: CodedMatrix, format: str) -> Encoded:
    """The bytes of `matrix`, followed by whatever `decode` takes apart from them."""
    record = _find(format)
    try:
        fitted = fit(matrix, record)
    except FormatError as error:
        raise FormatError(f"{error}. {_way_out(matrix, record)}") from None
    return record.pack(fitted)


def _way_out(matrix: CodedMatrix, refused: Format) -> str:
    sample = matrix[: max(1, SAMPLE_WEIGHTS // matrix.columns)]
    others = []
    for record in FORMATS.values():
        if record is not refused and not record.misfit(matrix.shape):
            try:
                fit(sample, record)
            except FormatError:
                continue
            others.append(record.name)
    ways = [f"try {', '.join(others)}"] if others else []
    if refused.levels and not refused.misfit(matrix.shape):
        kind = "ternary" if 0 in refused.levels else "binary"
        size = None if refused.group == "row" else refused.group
        ways.append(f"round it with tritwise.quantize(w.dequantize(), {kind!r}, group_size={size!r})")
    return f"Instead, {' or '.join(ways or ['pad its rows with zeros, and quantize it again'])}."


def _find(format: Any) -> Format:
    if not isinstance(format, str):
        raise DTypeError(f"The format must be a name such as 'q2_0', not {type(format).__name__}.")
    if format.lower() not in FORMATS:
        raise FormatError(f"Unknown format {format!r}. The formats are {', '.join(FORMATS)}.")
    return FORMATS[format.lower()]


def _shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise DTypeError(f"shape must be two integers (N, K), not {shape!r}.") from None
    if len(sizes) != 2 or min(sizes) < 1:
        raise ShapeError(f"shape is {sizes}, but must be two positive integers (N, K).")
    return sizes[0], sizes[1]


def _bytes(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        if data.dtype.kind not in "uiSV" or data.dtype.hasobject or data.dtype == bfloat16:
            raise DTypeError(f"data is {data.dtype}, not packed bytes. Pack numbers with tritwise.quantize.")
        return np.ascontiguousarray(data, data.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise DTypeError(f"data must be bytes, a buffer or an array, not {type(data).__name__}.") from None
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)


def _floats(values: Any, name: str) -> np.ndarray:
    """As float16 or float32. Unsigned integers are refused, since they are probably raw bits."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise DTypeError(f"{name} must be an array of floats.") from None
    if array.dtype == bfloat16:
        array = narrowest(array.astype(np.float32))
    elif array.dtype.kind not in "fi":
        raise DTypeError(f"{name} must be floats, not {array.dtype}. View raw bytes with numpy.frombuffer.")
    elif array.dtype != np.float16:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    if not all_finite(array):
        raise FormatError(f"{name} holds {array[~np.isfinite(array)][0]}, but must be finite in float32.")
    return array


def _with_bits(record: MLX, bits: Any, nbytes: int, shape: Shape) -> MLX:
    if bits is None:
        found = 8 * nbytes // (shape[0] * shape[1])
        return replace(record, bits=found) if found in record.widths else record
    if not isinstance(bits, int | np.integer) or bits not in record.widths:
        raise FormatError(f"bits is {bits!r}, but mlx codes can be read only with 1, 2, 4 or 8 bits.")
    return replace(record, bits=int(bits))
