"""Greedy and top-k sampling from a dense head, at half its memory traffic and with the same result.

An 8-bit copy of the head gives each logit to within |x| times the norm of its row's rounding error
(Cauchy-Schwarz). That proves which few rows can be among the top k, and those are computed exactly.
"""

import mmap
from functools import lru_cache
from typing import Any

import numpy as np

from tritwise.backends.cpu import panels
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.dense import add_dense
from tritwise.backends.cpu.job import Job, Rows, operand
from tritwise.backends.cpu.kernels import dense, rows
from tritwise.backends.cpu.kernels.matrix import LINE
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES
from tritwise.backends.cpu.memory import Buffer, address_of, round_up
from tritwise.backends.cpu.operands import Input, Output, rows_of
from tritwise.backends.cpu.packed import add_packed
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.reference import kernels as reference
from tritwise.backends.reference.sampling import adjust, sample
from tritwise.coded import Coding
from tritwise.machine import get_threads
from tritwise.plan import Norm
from tritwise.step import Sampling, Step

MAX_TOP_K = 256
MAX_ROWS = 2  # with more, arithmetic outweighs the traffic that is saved
SLAB_BYTES = 32 << 20  # of the head, in memory at a time while it is rounded
SUM_ERROR = 2e-4  # of |w| |x|: covers the float32 rounding in both products


def applies(step: Step) -> bool:
    samplings = step.samplings
    narrow = all(each.temperature == 0 or 0 < each.top_k <= MAX_TOP_K for each in samplings)
    return narrow and 0 < len(samplings) <= MAX_ROWS and not (step.logits or step.logprobs)


def _release_pages(array: np.ndarray) -> None:
    """If the array is a view of a file, stop holding it in memory: few of its rows will be read again."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and not array.flags.writeable and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def _round(head: np.ndarray) -> tuple[panels.Layout, Buffer, np.ndarray]:
    """The 8-bit copy, and for each row how far it can be off for an input of length 1."""
    columns, padded = head.shape[1], round_up(head.shape[1], LINE)
    layout = panels.layout_of(Coding(head.shape, 8, 128, columns, np.dtype(np.float32)), False)
    rough, norms = (
        Buffer(layout.panels * layout.panel_bytes, zeroed=True),
        np.empty((len(head), 2), np.float32),
    )
    step = round_up(-(-SLAB_BYTES // head.strides[0]), PANEL)
    for first in range(0, len(head), step):
        part, job = head[first : first + step], Job(get_threads())
        target = rough.address + first // PANEL * layout.panel_bytes, layout.panel_bytes
        arguments = rows.Rounding(
            *rows_of(part), columns, len(part), padded, *target, address_of(norms[first:])
        )
        job.add(
            compiled(rows.round_rows),
            arguments,
            -(-len(part) // PANEL),
            4 * PANEL * padded,
            SQUARE_BYTES + (PANEL + 4) * padded,
        )
        job.finish().run()
        _release_pages(head)
    return layout, rough, norms[:, 0] + SUM_ERROR * norms[:, 1]


class Shortlist:
    def __init__(self, head: np.ndarray, norm: Norm | None, preparation: tuple[int, float, int, int]) -> None:
        self._head, self._norm, self._preparation = head, norm, preparation
        self._ids, self._job = np.arange(len(head)), lru_cache(64)(self._build)
        self._layout, self._rough, self._bounds = _round(head)

    def _build(self, count: int, row_stride: int, threads: int) -> Job:
        """x, out and w are operands. `count` rows of the head, or with 0 the whole of its 8-bit copy."""
        job, x = Job(threads), Input(Rows(operand(0), 0), 1, *self._preparation)
        if count:
            w = rows_of(self._head)._replace(address=operand(2), row_stride=row_stride)
            add_dense(job, x, w, (count, self._head.shape[1]), Output(Rows(operand(1), 0)))
        else:
            add_packed(job, x, operand(2), self._layout, "float", Output(Rows(operand(1), 0)))
        return job.finish()

    def _exact(self, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The very bits that the whole head would give."""
        few = len(ids) < len(self._head) // 4
        w = self._head[np.resize(ids, round_up(len(ids), dense.BAND))] if few else self._head
        logits = np.empty(len(w), np.float32)
        self._job(len(w), w.strides[0], get_threads()).run(address_of(x), address_of(logits), address_of(w))
        return logits[: len(ids)] if few else logits[ids]

    def sample(self, x: np.ndarray, sampling: Sampling, own_token: int) -> int:
        """`x` is the head's input, before its norm and its rotation, which changes no length."""
        rough, ids, norm = np.empty(len(self._head), np.float32), self._ids, self._norm
        self._job(0, 0, get_threads()).run(address_of(x), address_of(rough), self._rough.address)
        normed = x if norm is None else reference.norm(x, norm.gain, None, norm.eps, center=False)
        highest = rough + self._bounds * np.float32(np.sqrt(np.square(normed).sum()))
        if np.isfinite(highest).all():
            # The exact logits of any k rows bound the k-th largest from below; take the k likeliest.
            highest = adjust(highest, sampling, own_token, ids)
            k = min(sampling.top_k if sampling.temperature else 1, len(ids))
            likely = np.argpartition(highest, -k)[-k:] if k > 1 else highest.argmax(0, keepdims=True)
            least = adjust(self._exact(x, likely), sampling, own_token, likely).min()
            ids = np.flatnonzero(highest >= least)
        return sample(self._exact(x, ids), sampling, own_token, ids)
