"""Runs a whole job on the calling thread, for calls so small that the way through the pool would show."""

from collections.abc import Callable
from typing import NamedTuple

from numba import int64

from tritwise.backends.cpu.pool import STAGE_BYTES, Stage
from tritwise.backends.cpu.simd.language import put, read
from tritwise.backends.cpu.simd.threads import call, exchange_if, pause, publish


class Brief(NamedTuple):
    """A `Blank` for each use of an operand follows."""

    busy: int  # only an interpreter without the global lock ever finds it set
    first: int  # stage
    end: int
    scratch: int
    blanks: int


class Blank(NamedTuple):
    operand: int
    place: int
    offset: int


HEAD_BYTES, BLANK_BYTES = 8 * len(Brief._fields), 8 * len(Blank._fields)


def run_brief() -> Callable[..., None]:
    def kernel(job: int, x: int, out: int, bias: int, w: int) -> None:
        while not exchange_if(job, 0, 1):
            pause()
        a, operands = read(Brief, job), (x, out, bias, w)
        for index in range(a.blanks):
            blank = read(Blank, job + HEAD_BYTES + index * BLANK_BYTES)
            put(int64, blank.place, operands[blank.operand] + blank.offset)
        for at in range(a.first, a.end, STAGE_BYTES):
            stage = read(Stage, at)
            call(stage.kernel, (stage.arguments, 0, stage.units, a.scratch))
        publish(job, 0)

    return kernel
