"""Up to four rows times float weights that are stored as [K, N].

A thread owns neighbouring outputs, and programs share K. Each part of a sum is one chain of fused
multiply-adds, so the other rows cannot change a row's bits.
"""

# Kernels grow tuples.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_below
from tritwise.backends.cuda.operands import Epilogue, Source, Target, load_row, offset
from tritwise.backends.cuda.splits import MAX_SPLITS, Factors, add_parts, finish_or_store, room_for_parts

WIDE, NARROW = (256, 16), (64, 32)  # outputs of a program, and loads of them that are in flight


@triton.jit
def transposed_gemv_kernel(
    w: tl.tensor,
    w_stride: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    parts: tl.tensor,
    factors: tl.tuple,
    n_count: tl.tensor,
    k_count: tl.tensor,
    M: tl.constexpr,
    EPILOGUE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    first_n, share = tl.program_id(0) * OUTPUTS, tl.cdiv(k_count, tl.num_programs(1) * AHEAD) * AHEAD
    n, start = first_n + tl.arange(0, OUTPUTS), tl.program_id(1) * share
    sums = (tl.zeros((OUTPUTS,), tl.float32),) * M
    ptx.wait(HOPPER)
    ptx.release(HOPPER)
    for first in range(start, tl.minimum(start + share, k_count), AHEAD):
        columns, added = (), ()
        for i in tl.static_range(AHEAD):
            columns += (
                tl.load(w + offset(first + i, w_stride) + n, (n < n_count) & (first + i < k_count), 0.0),
            )
        for m in tl.static_range(M):
            total = sums[m]
            for i in tl.static_range(AHEAD):
                total = tl.fma(columns[i].to(tl.float32), load_row(source, m, first + i, k_count), total)
            added += (total,)
        sums = added
    for m in tl.static_range(M):
        finish_or_store(sums[m][:, None], parts, factors, target, 0, first_n, m, n_count, M, EPILOGUE)


def transposed_gemv(gpu: Gpu, source: Source, w: torch.Tensor, target: Target, epilogue: Epilogue) -> None:
    m, (n, k) = len(source.x), w.shape
    outputs, ahead = WIDE if n * k >= 1 << 24 and n >= 4096 else NARROW
    tiles = ceil_div(n, outputs)
    splits = power_below(min(16 * gpu.processors // tiles, ceil_div(k, 2 * ahead), MAX_SPLITS))
    parts = room_for_parts(gpu, m, splits, n, outputs)
    arguments = w, w.stride(1), source, target, parts, Factors(), n, k, m, epilogue, outputs, ahead
    gpu.launch(transposed_gemv_kernel, (tiles, splits), *arguments, num_warps=2, num_stages=1)
    add_parts(gpu, parts, Factors(), target, n, epilogue)
