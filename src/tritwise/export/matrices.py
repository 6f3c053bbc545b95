"""Which type each matrix is written in. No weight changes, unless its scale is to be rounded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tritwise.checkpoints.gguf_model import PROJECTION_SCALE
from tritwise.checkpoints.stored import FLOATS, Stored
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.errors import FormatError
from tritwise.export.writer import Encoded
from tritwise.formats import FORMATS
from tritwise.formats.fitting import fit
from tritwise.formats.orders import has_code_three, pieces
from tritwise.scales import bits_of, cast_exactly

STOCK_TYPES = ("q1_0", "q2_0", "tq1_0", "tq2_0")  # which llama.cpp runs
FORK_TYPES = ("pq2_0", "ptq1_0", "i2_s", "iq2_bn")
FLOAT_TYPES = ("f16", "bf16", "f32")
TYPES = STOCK_TYPES + FORK_TYPES + FLOAT_TYPES
PROBE_ROWS = 4
MAX_ROUNDING = 0.01  # a scale that rounding changes by more lies outside the range of its type


def is_low_bit(matrix: HostMatrix) -> bool:
    return (
        isinstance(matrix, CodedMatrix) and matrix.bits <= 2 and matrix.zero == 1 and matrix.minimums is None
    )


class Encoder:
    """The layers' ternary and 1-bit matrices get the type `kind`, or are refused.

    Other matrices get it if it holds them, and otherwise a type that does. With no `kind`, all do.
    """

    def __init__(self, kind: str | None, round_scales: bool) -> None:
        self.kind, self.round_scales = kind, round_scales
        self.types: Counter[str] = Counter()
        self.scale_error = 0.0  # the largest relative one
        self.scales_apart = 0

    def encode(
        self, name: str, matrix: HostMatrix, stored: Stored | None, has_scale: bool
    ) -> Iterator[Encoded]:
        """`stored` is where it lies in a GGUF, and `has_scale` whether a `.scale` tensor goes with it."""
        scale_name, low_bit = name.removesuffix(".weight") + ".scale", is_low_bit(matrix)
        may_split = PROJECTION_SCALE.fullmatch(scale_name) is not None and not has_scale
        strict = name.startswith("blk.") and (low_bit or self.kind in FLOAT_TYPES)
        own = ["q1_0", "q2_0"] if low_bit else []
        for kind in dict.fromkeys([self.kind, *own] if self.kind else own):
            try:
                data, factor = self._as(matrix, kind, may_split)
            except FormatError as error:
                if strict and kind == self.kind:
                    raise FormatError(self._refusal(name, matrix, error, may_split)) from None
                continue
            if factor is not None:
                self.scales_apart += 1
                yield Encoded(scale_name, (1,), "f32", factor)
            break
        else:
            kind, data = _as_it_is(matrix, stored)
        self.types[kind] += 1
        yield Encoded(name, matrix.shape, kind, data)

    def _as(
        self, matrix: HostMatrix, kind: str, may_split: bool
    ) -> tuple[bytes | np.ndarray, np.ndarray | None]:
        """The data, and the one scale if that has to lie apart."""
        try:
            return _exactly(matrix, kind), None
        except FormatError:
            if not (isinstance(matrix, CodedMatrix) and is_low_bit(matrix)):
                raise
            if self.round_scales:
                rounded, error = _rounded(matrix, kind)
                data = _exactly(rounded, kind)
                self.scale_error = max(self.scale_error, error)
                return data, None
            sizes = np.abs(matrix.scales)
            if not (may_split and (top := sizes.max()) and np.isin(sizes, (0, top)).all()):
                raise
            return _exactly(replace(matrix, scales=np.sign(matrix.scales)), kind), np.array([top], np.float32)

    def _refusal(self, name: str, matrix: HostMatrix, reason: FormatError, may_split: bool) -> str:
        exact, ways = [], []
        for kind in TYPES:
            with suppress(FormatError):
                Encoder(kind, False)._as(matrix, kind, may_split)
                exact.append(kind)
        with suppress(FormatError):
            assert self.kind
            (rounding := Encoder(self.kind, True))._as(matrix, self.kind, may_split)
            ways.append(
                f"pass --round-scales (round_scales=True), which changes its weights by at most "
                f"{rounding.scale_error:.3%}"
            )
        ways.append(f"choose a type that holds it: {', '.join(exact)}")
        return f"Cannot write {name} as {self.kind} without loss. {reason}. Instead, {' or '.join(ways)}."


def _exactly(matrix: HostMatrix, kind: str) -> bytes | np.ndarray:
    if kind in FLOATS:
        return _floats(matrix, kind)
    if not isinstance(matrix, CodedMatrix):
        raise FormatError("Its weights are not ternary")
    record = FORMATS[kind]
    if not is_low_bit(matrix) and not record.misfit(matrix[:PROBE_ROWS].shape):
        fit(matrix[:PROBE_ROWS], record)  # wide codes seldom fit, and it is slow to try them all
    data = record.pack(fit(matrix, record))
    assert isinstance(data, bytes)
    return data


def _floats(matrix: HostMatrix, kind: str) -> np.ndarray:
    if isinstance(matrix, np.ndarray) and matrix.dtype == FLOATS[kind]:
        return np.ascontiguousarray(matrix)
    floats = np.empty(matrix.shape, FLOATS[kind])
    if isinstance(matrix, CodedMatrix) and floats.itemsize == 2 and _signed_scales(matrix, floats):
        return floats
    for rows in pieces(matrix.shape[0], 4 * matrix.shape[1]):
        part = matrix[rows]
        values = part.dequantize() if isinstance(part, CodedMatrix) else part.astype(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            floats[rows] = values
        if (lost := (floats[rows].astype(np.float32) != values) & ~np.isnan(values)).any():
            raise FormatError(f"The weight {values[lost][0]:.9g} is not a value of {kind}")
    return floats


def _signed_scales(matrix: CodedMatrix, out: np.ndarray) -> bool:
    """Write weights that are 0 or plus or minus a scale as bits, since casting to 16 bits is slow."""
    if not is_low_bit(matrix) or (matrix.bits == 2 and has_code_three(matrix.codes)):
        return False
    if (scales := cast_exactly(matrix.scales.astype(np.float32), out.dtype.type)) is None:
        return False
    for rows in pieces(len(out), 2 * matrix.columns):
        levels = matrix[rows].levels().view(np.uint16)
        sizes = bits_of(scales[rows]).repeat(matrix.group_size, axis=1)[:, : matrix.columns]
        np.bitwise_xor(sizes * (levels & 1), levels & 0x8000, out=bits_of(out)[rows])
    return True


def _as_it_is(matrix: HostMatrix, stored: Stored | None) -> tuple[str, bytes | np.ndarray]:
    if stored and (stored.format in FLOATS or not FORMATS[stored.format].levels):
        return stored.format, stored.data()
    own = [
        kind for kind in ("f16", "bf16") if isinstance(matrix, np.ndarray) and matrix.dtype == FLOATS[kind]
    ]
    for kind in own or ("f16", "bf16"):
        with suppress(FormatError):
            return kind, _floats(matrix, kind)
    return "f32", _floats(matrix, "f32")


def _rounded(matrix: CodedMatrix, kind: str) -> tuple[CodedMatrix, float]:
    dtype = FLOATS[kind] if kind in FLOATS else np.dtype(FORMATS[kind].scale_type)
    with np.errstate(over="ignore", under="ignore"):
        before = matrix.scales.astype(np.float32)
        after = before.astype(dtype).astype(np.float32)
    errors = np.abs(after - before) / np.where(before == 0, 1, np.abs(before))
    if errors.max() > MAX_ROUNDING:
        raise FormatError(f"The scale {before.flat[errors.argmax()]:.9g} is outside the range of {dtype}")
    return replace(matrix, scales=after), float(errors.max())
