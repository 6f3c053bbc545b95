"""The float32 GEMM, which is BLAS's job."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from tritwise.backends.cpu.memory import address_of

SMALL = 1 << 10  # elements of a result whose temporary costs less than a foreign call
PART = 1 << 16  # elements at a time, where BLAS cannot take the strides of the result
MAX_INT = 2**31 - 1


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    if not accumulate:
        np.matmul(a, b, out)
    elif out.size <= SMALL:
        out += a @ b
    elif leading := _leading(out):
        _add_product(b, a, out, leading)  # row-major C = A B is column-major C' = B' A'
    elif leading := _leading(out.T):
        _add_product(a.T, b.T, out, leading)
    else:
        step = max(1, PART // out.shape[1])
        for first in range(0, len(out), step):
            out[first : first + step] += a[first : first + step] @ b


def _leading(matrix: np.ndarray) -> int:
    """The leading dimension with which BLAS reads `matrix`.T, or 0 if it cannot."""
    (rows, columns), (row_stride, stride) = matrix.shape, matrix.strides
    leading = row_stride // 4 if rows > 1 else columns
    fits = matrix.flags.aligned and (stride == 4 or columns == 1) and columns <= leading <= MAX_INT
    return leading if fits else 0


def _add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray, leading: int) -> None:
    """To the column-major matrix at `out`, add left.T @ right.T."""
    flags, operands, alive = [], [], []
    for matrix in left, right:
        flipped = not _leading(matrix) and bool(_leading(matrix.T))
        alive.append(matrix.T if flipped else matrix if _leading(matrix) else matrix.copy())
        flags.append(b"T" if flipped else b"N")
        operands += [ctypes.c_void_p(address_of(alive[-1])), _int(_leading(alive[-1]))]
    one, sizes = ctypes.byref(ctypes.c_float(1)), (left.shape[1], right.shape[0], left.shape[0])
    _sgemm()(*flags, *map(_int, sizes), one, *operands, one, ctypes.c_void_p(address_of(out)), _int(leading))


def _int(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


@cache
def _sgemm() -> Callable:
    """SciPy's own wrapper would copy strided operands, so we call the routine that it exports."""
    from numba.extending import get_cython_function_address

    return ctypes.CFUNCTYPE(None)(get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))
