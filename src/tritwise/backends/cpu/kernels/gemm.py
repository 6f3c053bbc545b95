"""Calls BLAS's `sgemm`, which takes each of its arguments by address."""

from typing import NamedTuple

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.language import read
from tritwise.backends.cpu.simd.threads import call


class Gemm(NamedTuple):
    """In the order of `sgemm`'s own. It reads a character, int32 or float32 from the low end of a field."""

    flip_a: int
    flip_b: int
    m: int
    n: int
    k: int
    alpha: int
    a: int
    a_leading: int
    b: int
    b_leading: int
    beta: int
    c: int
    c_leading: int
    routine: int


def gemm() -> Kernel:
    def kernel(at: int, first: int, end: int, scratch: int) -> None:
        g = read(Gemm, at)
        call(
            g.routine,
            (
                at,
                at + 8,
                at + 16,
                at + 24,
                at + 32,
                at + 40,
                g.a,
                at + 56,
                g.b,
                at + 72,
                at + 80,
                g.c,
                at + 96,
            ),
        )

    return kernel
