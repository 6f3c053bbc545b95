"""With few tiles, several programs of a product share a tile's K, and each stores its part of the sums.

A further launch adds the parts in a fixed order, so results do not vary from run to run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above
from tritwise.backends.cuda.operands import Epilogue, Target, finish, offset

MAX_SPLITS = 32
ADDED = 1024  # sums that a program adds the parts of


class Factors(NamedTuple):
    """What sums are multiplied by before the epilogue. Whole tiles of each may be read."""

    of_rows: torch.Tensor | None = None
    of_outputs: torch.Tensor | None = None


@triton.jit
def finish_or_store(
    sums: tl.tensor,
    parts: tl.tensor,
    factors: tl.tuple,
    target: tl.tuple,
    base: tl.tensor,
    first_n: tl.tensor,
    first_m: tl.tensor,
    n_count: tl.tensor,
    m_count: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """Scale and `finish` the sums, or leave them in `parts`. Axis 1 of the grid is the split."""
    BLOCK_N: tl.constexpr = sums.shape[0]
    n, m = first_n + tl.arange(0, BLOCK_N)[:, None], first_m + tl.arange(0, sums.shape[1])[None, :]
    if parts is None:
        y = sums.to(tl.float32)
        if factors.of_rows is not None:
            y *= tl.load(factors.of_rows + m)
        if factors.of_outputs is not None:
            y *= tl.load(factors.of_outputs + n).to(tl.float32)
        finish(y, target, base, first_n, first_m, n_count, m_count, EPILOGUE)
    else:
        width = tl.cdiv(n_count, BLOCK_N) * BLOCK_N
        tl.store(parts + offset(m * tl.num_programs(1) + tl.program_id(1), width) + n, sums, m < m_count)


@triton.jit(do_not_specialize=["m_count"])
def add_parts_kernel(
    parts: tl.tensor,
    factors: tl.tuple,
    target: tl.tuple,
    n_count: tl.tensor,
    m_count: tl.tensor,
    width: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EPILOGUE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    first_n, m = tl.program_id(1) * BLOCK, tl.program_id(0)
    n = first_n + tl.arange(0, BLOCK)[:, None]
    ptx.wait(HOPPER)
    sums = tl.zeros((BLOCK, 1), parts.dtype.element_ty)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + offset(m * SPLITS + split, width) + n, n < width)
    finish_or_store(sums, None, factors, target, 0, first_n, m, n_count, m_count, EPILOGUE)


def room_for_parts(
    gpu: Gpu, m: int, splits: int, n: int, block_n: int, dtype: torch.dtype = torch.float32
) -> torch.Tensor | None:
    """[M, splits, N in whole tiles], unless K is not split."""
    return gpu.empty(m, splits, ceil_div(n, block_n) * block_n, dtype=dtype) if splits > 1 else None


def add_parts(
    gpu: Gpu, parts: torch.Tensor | None, factors: Factors, target: Target, n: int, epilogue: Epilogue
) -> None:
    if parts is not None:
        m, splits, width = parts.shape
        block = max(min(power_above(width), ADDED, 8 * ADDED // power_above(splits)), 128)
        arguments = parts, factors, target, n, m, width, splits, block, epilogue
        gpu.launch(add_parts_kernel, (m, ceil_div(n, block)), *arguments, num_warps=4)
