"""Each token's row of a table, as float32."""

import torch
import triton
import triton.language as tl

from tritwise import step
from tritwise.backends.cuda import message, ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants
from tritwise.backends.cuda.weights import CudaPacked

BLOCK = tl.constexpr(512)
PREVIOUS = tl.constexpr(step.PREVIOUS)


@triton.jit
def _dequantize(w: tl.tuple, n: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    byte = tl.load(
        w.codes.to(tl.pointer_type(tl.uint8)) + (n * W.chunks + k // (16 * W.fields)) * 16 + k % 16
    )
    code = byte.to(tl.int32) >> k // 16 % W.fields * W.bits & (1 << W.bits) - 1
    group = n * W.groups
    if W.group:
        group += k // W.group
    values = (code * W.stride - W.zero) * tl.load(w.scales + group).to(tl.float32)
    if w.minimums is not None:
        values -= tl.load(w.minimums + group)
    return values


@triton.jit
def embed_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    W: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Also replaces PREVIOUS in `rows` by the slot's token. `W` is None for a dense table.

    Later kernels read the message and the cache before they wait, so they are released only after the wait.
    """
    ptx.wait(HOPPER)
    ptx.release(HOPPER)
    row, k = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows += row * message.ROW_WORDS
    token, previous = tl.load(rows + message.TOKEN), tl.load(sampled + tl.load(rows + message.SLOT))
    token = tl.minimum(tl.maximum(tl.where(token == PREVIOUS, previous, token), 0), vocabulary - 1)
    if W is None:
        values = tl.load(table + token * width + k, k < width).to(tl.float32)
    else:
        values = _dequantize(table, token, k, W)
    tl.store(out + row * width + k, values, k < width)
    tl.store(rows + message.TOKEN, token)  # each of the row's programs arrives at the same one


def embed(
    gpu: Gpu, table: CudaPacked | torch.Tensor, rows: torch.Tensor, sampled: torch.Tensor, out: torch.Tensor
) -> None:
    arrays, layout = (
        (table.arrays, constants(table.layout)) if isinstance(table, CudaPacked) else (table, None)
    )
    grid = len(out), ceil_div(table.shape[1], BLOCK.value)
    gpu.launch(embed_kernel, grid, arrays, rows, sampled, out, *table.shape, layout, num_warps=4)
