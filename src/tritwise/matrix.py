"""The public face of a quantised matrix."""

from typing import Any, Literal

import numpy as np

from tritwise import formats
from tritwise.arrays import is_tensor, to_host
from tritwise.backends import get_backend
from tritwise.backends.base import MAX_COLUMNS, DeviceArray
from tritwise.coded import CodedMatrix
from tritwise.errors import DTypeError, ShapeError
from tritwise.quantizer import quantize_matrix


class PackedMatrix:
    """An immutable ternary or 1-bit matrix [N, K] on one device, in the layout that is fastest there.

    Make one with `quantize` or `from_bytes`.
    """

    __slots__ = ("__weakref__", "backend", "packed")

    def __init__(self, matrix: CodedMatrix, device: Any = "cpu") -> None:
        if not isinstance(matrix, CodedMatrix):
            raise DTypeError("Make a PackedMatrix with tritwise.quantize or PackedMatrix.from_bytes.")
        if matrix.columns > MAX_COLUMNS:
            raise ShapeError(f"K is {matrix.columns}, but integer sums are exact only up to {MAX_COLUMNS}.")
        self.backend = get_backend(device)
        self.packed = self.backend.pack(matrix)

    @classmethod
    def from_bytes(
        cls,
        data: Any,
        format: str,
        shape: tuple[int, int],
        *,
        scales: Any = None,
        biases: Any = None,
        bits: int | None = None,
    ) -> "PackedMatrix":
        """Read a matrix of `shape` (N, K) without loss. `data` is any buffer, and is copied.

        `ternary_rows`, `hf_bitnet` and `mlx` keep their `scales` apart; `mlx` has `biases` and `bits` too.
        """
        return cls(formats.decode(to_host(data), format, shape, to_host(scales), to_host(biases), bits))

    def to_bytes(self, format: str) -> Any:
        """The matrix in a file format, or FormatError if that would change any weight.

        Formats whose scales lie apart give (data, scales), and `mlx` gives (data, scales, biases).
        """
        return formats.encode(self.coded(), format)

    def coded(self) -> CodedMatrix:
        """A copy of the codes and scales in host memory."""
        return self.backend.unpack(self.packed)

    def dequantize(self) -> np.ndarray:
        """The weights as a float32 NumPy array."""
        return self.coded().dequantize()

    def to(self, device: Any) -> "PackedMatrix":
        return self if get_backend(device) is self.backend else PackedMatrix(self.coded(), device)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.coding.shape

    @property
    def bits(self) -> int:
        return self.packed.coding.bits

    @property
    def group_size(self) -> int:
        """How many weights along K share a scale."""
        return self.packed.coding.group_size

    @property
    def nbytes(self) -> int:
        """Memory held on the device."""
        return self.packed.nbytes

    @property
    def device(self) -> str:
        return self.backend.name

    def __reduce__(self) -> tuple[type, tuple[CodedMatrix, str]]:
        return PackedMatrix, (self.coded(), self.device)  # the packed layout depends on the machine

    def __repr__(self) -> str:
        return (
            f"PackedMatrix(shape={self.shape}, bits={self.bits}, group_size={self.group_size}, "
            f"device={self.device!r})"
        )


def quantize(
    matrix: Any,
    kind: Literal["ternary", "binary"] = "ternary",
    group_size: int | Literal["tensor"] | None = 128,
) -> PackedMatrix:
    """Round `matrix` [N, K] to -1, 0, +1 ("ternary") or -1, +1 ("binary") times a scale.

    A scale is the mean magnitude of `group_size` weights along K, of a row (None), or of the whole
    matrix ("tensor"). Weights that already have this form are kept exactly. The result is on the
    device of `matrix`.
    """
    if isinstance(matrix, DeviceArray):
        device = matrix.backend.name
    else:
        device = matrix.device if is_tensor(matrix) else "cpu"
    return PackedMatrix(quantize_matrix(to_host(matrix), kind, group_size), device)
