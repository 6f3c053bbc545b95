"""The float32 GEMM, which is BLAS's job."""

from functools import lru_cache

import numpy as np

from tritwise.backends.base import Replay
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job
from tritwise.backends.cpu.kernels.gemm import Gemm, gemm
from tritwise.backends.cpu.memory import address_of
from tritwise.backends.cpu.operands import OUT, W, X
from tritwise.machine import get_threads

SMALL = 1 << 15  # multiply-adds that take less time than the way through NumPy
PART = 1 << 16  # elements at a time, where BLAS cannot take the strides of the result
MAX_INT = 2**31 - 1
ONE = 0x3F800000  # as float32

Layout = tuple[bool, int]  # whether rows are contiguous, and the leading dimension


def job_for(a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> Replay | None:
    """A job, if that beats NumPy's `matmul` and BLAS can take the strides."""
    if not accumulate and out.size * len(b) > SMALL:
        return None
    layouts = _layout(a), _layout(b), _layout(out)
    return None if None in layouts else _job(*layouts, *out.shape, len(b), accumulate, get_threads())


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """For operands that have no job."""
    if not accumulate:
        np.matmul(a, b, out)
        return
    a, b = (each if _layout(each) else each.copy() for each in (a, b))
    if job := job_for(a, b, out, accumulate):
        job(address_of(a), address_of(out), 0, address_of(b))
        return
    step = max(1, PART // out.shape[1])
    for first in range(0, len(out), step):
        out[first : first + step] += a[first : first + step] @ b


def _layout(matrix: np.ndarray) -> Layout | None:
    for by_rows, each in (True, matrix), (False, matrix.T):
        (rows, columns), (row_stride, stride) = each.shape, each.strides
        leading = row_stride // 4 if rows > 1 else columns
        if (
            matrix.flags.aligned
            and (stride == 4 or columns == 1)
            and columns <= leading <= MAX_INT
            and rows <= MAX_INT
        ):
            return by_rows, leading
    return None


@lru_cache(1024)
def _job(a: Layout, b: Layout, out: Layout, m: int, n: int, k: int, accumulate: bool, threads: int) -> Replay:
    """SciPy's own wrapper would copy strided operands, so we call the routine that it exports."""
    from numba.extending import get_cython_function_address

    routine = get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
    # BLAS is column-major, where row-major C = A B reads as C' = B' A'.
    left, right, sizes = ((W, *b), (X, *a), (n, m)) if out[0] else ((X, *a), (W, *b), (m, n))
    flips = (ord("N" if by_rows == out[0] else "T") for _, by_rows, _ in (left, right))
    fields = *flips, *sizes, k, ONE, *left[::2], *right[::2], ONE * accumulate, OUT, out[1], routine
    job = Job(threads)
    job.add(compiled(gemm), Gemm._make(fields), 1, m * n * k // 4)  # one unit: BLAS has threads of its own
    return job.finish().replay()
