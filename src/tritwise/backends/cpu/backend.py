"""The public kernels on the CPU. A call's job is built once for its shapes and strides, then replayed."""

from functools import lru_cache
from math import prod
from typing import Any, get_args

import numpy as np

from tritwise.backends.base import Program, Replay
from tritwise.backends.cpu import blas, panels
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.dense import add_dense
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import norm
from tritwise.backends.cpu.kernels.sweep import UNIT_BYTES, Sweep
from tritwise.backends.cpu.kernels.sweep import sweep as sweep_kernel
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES
from tritwise.backends.cpu.memory import address_of, round_up
from tritwise.backends.cpu.operands import BIAS, NOTHING, OUT, Input, Output, W, X
from tritwise.backends.cpu.packed import add_packed
from tritwise.backends.cpu.simd.floats import KINDS, WIDTH
from tritwise.backends.cpu.simd.isa import CPU_NAME, ISA
from tritwise.backends.host import HostBackend
from tritwise.backends.strides import collapse
from tritwise.coded import CodedMatrix
from tritwise.machine import get_threads
from tritwise.plan import Extension, Plan, Rule

JOBS = 1024  # kept for each kernel
MAX_TURNED_BYTES = 1 << 20  # of a norm's row, where each thread copies 16 at a time
MIN_CUT_COLUMNS = 1 << 15  # a shorter row is done before a second thread could help
ROWS_PER_THREAD = 4  # with fewer, long rows are cut into pieces

Strides = tuple[int, ...]
Form = tuple[Strides, np.dtype] | None  # what a job needs to know of an optional vector


class CpuBackend(HostBackend):
    name = "cpu"
    extensions = frozenset(get_args(Extension))

    def describe(self) -> str:
        return f"{CPU_NAME}, {ISA.name}, {get_threads()} thread{'s' * (get_threads() > 1)}"

    def pack(self, matrix: CodedMatrix) -> panels.Panels:
        return panels.pack(matrix)

    def unpack(self, packed: panels.Panels) -> CodedMatrix:
        return panels.unpack(packed)

    def packed_linear(
        self, x: np.ndarray, w: panels.Panels, bias: Any, rule: Rule, out: np.ndarray
    ) -> Replay | None:
        form, bias_at = _optional(bias)
        if job := _packed_job(x.shape, x.strides, x.dtype, out.strides, form, w.layout, rule, get_threads()):
            return _run(job, x, out, bias_at, w.buffer.address)
        out[...] = _through_matrices(x, out, lambda rows, y: self.packed_linear(rows, w, bias, rule, y))
        return None

    def dense_linear(self, x: np.ndarray, w: np.ndarray, bias: Any, out: np.ndarray) -> Replay | None:
        (form, bias_at), weights = _optional(bias), (w.shape, w.strides, w.dtype)
        if job := _dense_job(x.shape, x.strides, x.dtype, out.strides, form, weights, get_threads()):
            return _run(job, x, out, bias_at, address_of(w))
        out[...] = _through_matrices(x, out, lambda rows, y: self.dense_linear(rows, w, bias, y))
        return None

    def matmul(self, a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> Replay | None:
        if job := blas.job_for(a, b, out, accumulate):
            return _run(job, a, out, 0, address_of(b))
        blas.matmul(a, b, out, accumulate)
        return None

    def norm(
        self, x: np.ndarray, weight: Any, bias: Any, eps: float, center: bool, out: np.ndarray
    ) -> Replay | None:
        (weight_form, weight_at), (bias_form, bias_at) = _optional(weight), _optional(bias)
        forms = x.shape, x.strides, x.dtype, out.strides, weight_form, bias_form
        if job := _norm_job(forms, eps, center, get_threads()):
            return _run(job, x, out, bias_at, weight_at)
        for part, target in zip(x, out, strict=True):
            self.norm(part, weight, bias, eps, center, target)
        return None

    def compile(self, plan: Plan) -> Program:
        from tritwise.backends.cpu.program import CpuProgram

        self.require(plan)
        return CpuProgram(plan)


def sweep(memory: np.ndarray, streams: int) -> None:
    """Read contiguous `memory` once, in that many streams for each thread."""
    job, units = Job(get_threads()), memory.nbytes // (streams * UNIT_BYTES)
    arguments = Sweep(address_of(memory), units * UNIT_BYTES - 64)  # streams start in different cache sets
    job.add(compiled(sweep_kernel, streams), arguments, units, streams * UNIT_BYTES, 64 * streams)
    job.finish().run()


def _run(job: Replay, x: np.ndarray, out: np.ndarray, bias_at: int, w_at: int) -> Replay:
    job(address_of(x), address_of(out), bias_at, w_at)
    return job


def _optional(vector: np.ndarray | None) -> tuple[Form, int]:
    return (None, 0) if vector is None else ((vector.strides, vector.dtype), address_of(vector))


def _vector(address: int, form: Form) -> Rows:
    return NOTHING if form is None else Rows(address, 0, form[0][0], KINDS[form[1]])


def _through_matrices(x: np.ndarray, out: np.ndarray, run: Any) -> np.ndarray:
    """For rows that no single stride reaches: a copy costs far less than more passes over the weights."""
    y = np.empty((prod(out.shape[:-1]), out.shape[-1]), out.dtype)
    run(x.reshape(-1, x.shape[-1]), y)
    return y.reshape(out.shape)


def _ends(
    shape: Strides, strides: Strides, dtype: np.dtype, out_strides: Strides, bias: Form
) -> tuple[Input, Output] | None:
    (count, x_stride, out_stride), *more = collapse(shape[:-1], strides, out_strides)
    x, out = (
        Rows(X, x_stride, strides[-1], KINDS[dtype]),
        Rows(OUT, out_stride, out_strides[-1], KINDS[dtype]),
    )
    return None if more else (Input(x, count), Output(out, _vector(BIAS, bias)))


@lru_cache(JOBS)
def _packed_job(*key: Any) -> Replay | None:
    *forms, layout, rule, threads = key
    if not (ends := _ends(*forms)):
        return None
    add_packed(job := Job(threads), ends[0], W, layout, rule, ends[1])
    return job.finish().replay()


@lru_cache(JOBS)
def _dense_job(*key: Any) -> Replay | None:
    *forms, (shape, strides, dtype), threads = key
    if not (ends := _ends(*forms)):
        return None
    w, batches = Rows(W, strides[-2], strides[-1], KINDS[dtype]), (shape[0], strides[0]) if shape[2:] else ()
    add_dense(job := Job(threads), ends[0], w, shape[-2:], ends[1], *batches)
    return job.finish().replay()


@lru_cache(JOBS)
def _norm_job(forms: tuple, eps: float, center: bool, threads: int) -> Replay | None:
    shape, strides, dtype, out_strides, weight, bias = forms
    axes = collapse(shape[:-1], strides, out_strides)
    if len(axes) > 3:
        return None
    lengths, x_steps, out_steps = zip(*[(1, 0, 0)] * (3 - len(axes)), *axes, strict=True)
    vectors = [field for v in (_vector(W, weight), _vector(BIAS, bias)) for field in (v.address, *v[2:])]
    axes_fields = *lengths[1:], *x_steps, strides[-1], *out_steps, out_strides[-1], shape[-1]
    rows, columns, job = prod(lengths), shape[-1], Job(threads)
    cut = columns >= MIN_CUT_COLUMNS and rows < ROWS_PER_THREAD * threads
    row_bytes = 4 * (round_up((norm.PIECE if cut else columns) + WIDTH, 2 * WIDTH) + WIDTH)
    across = lengths[2] >= WIDTH // 2 and abs(x_steps[2]) < abs(strides[-1])
    turned = WIDTH if across and row_bytes <= MAX_TURNED_BYTES else 0
    fields = X, OUT, KINDS[dtype], *axes_fields, *vectors, eps, center, row_bytes, turned
    if cut:
        units = rows * -(-columns // norm.PIECE)
        arguments = norm.NormedRows._make((*fields, job.workspace("pieces", units * norm.PIECE_BYTES)))
        for kernel in norm.measure_pieces, norm.norm_pieces:
            job.add(compiled(kernel), arguments, units, norm.PIECE, 3 * row_bytes)
    else:
        scratch = SQUARE_BYTES + (3 + turned) * row_bytes
        job.add(compiled(norm.norm_rows), norm.NormedRows._make((*fields, 0)), rows, columns + 256, scratch)
    return job.finish().replay()
