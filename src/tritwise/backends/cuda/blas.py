"""The products of two float matrices that cuBLAS does faster than our kernels, and as accurately."""

import torch
from torch import Tensor

from tritwise.backends.cuda.dense import is_aligned, is_transposed
from tritwise.backends.cuda.tiles import MAX_VECTOR_ROWS

MAX_STREAMED_ROWS, MIN_STREAMED = 64, 1 << 22  # rows and weights for which three TF32 products are faster


def suits(x: Tensor, w: Tensor) -> bool:
    """For x [M, K] and w [N, K]."""
    if x.dtype is not w.dtype or (m := x.shape[0]) <= MAX_VECTOR_ROWS:
        return False
    if x.dtype is not torch.float32:
        return is_transposed(w)
    if m <= MAX_STREAMED_ROWS and w.numel() >= MIN_STREAMED and is_aligned(w) and is_aligned(x):
        return False
    return torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")


def product(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """Autocast leaves calls with `out` alone. For a 16-bit one, cuBLAS may add its parts in that type."""
    if accumulate:
        sums = out.addmm_(x, w.t())
    elif out.dtype is torch.float32:
        sums = torch.mm(x, w.t(), out=out)
    else:
        sums = out.new_empty(out.shape, dtype=torch.float32)
        torch.mm(x, w.t(), out_dtype=torch.float32, out=sums)
    if bias is not None:
        sums += bias
    if sums is not out:
        out.copy_(sums)
