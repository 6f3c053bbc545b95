"""The two ends that all products share: the rows that go in, and what is done to the sums."""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.plan import Gate

Epilogue = Literal["store", "add"] | Gate


class Source(NamedTuple):
    """Rows [M, K], to be RMS-normed first if there is a `gain`."""

    x: torch.Tensor
    row_stride: int
    stride: int
    gain: torch.Tensor | None  # float32 [K], which no kernel writes
    eps: float | None

    @classmethod
    def of(cls, x: torch.Tensor, gain: torch.Tensor | None = None, eps: float | None = None) -> "Source":
        return cls(x, x.stride(-2), x.stride(-1), gain, eps)


class Target(NamedTuple):
    """Rows [M, N], or [M, N / 2] behind a gate."""

    y: torch.Tensor
    row_stride: int
    stride: int
    bias: torch.Tensor | None
    bias_stride: int | None
    ragged: int | None  # unless None, Triton cannot see that the rows are whole runs of 16 bytes

    @classmethod
    def of(cls, y: torch.Tensor, bias: torch.Tensor | None = None) -> "Target":
        ragged = 1 if (y.shape[-1] | y.stride(-2)) % 16 else None
        return cls(y, y.stride(-2), y.stride(-1), bias, None if bias is None else bias.stride(0), ragged)


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Arrays may hold more than 2**31 elements."""
    return tl.cast(index, tl.int64) * stride


@triton.jit
def load_row(source: tl.tuple, m: tl.tensor, k: tl.tensor, columns: tl.tensor) -> tl.tensor:
    at = source.x + offset(m, source.row_stride) + offset(k, source.stride)
    return tl.load(at, k < columns, 0.0).to(tl.float32)


@triton.jit
def inverse_rms(squares: tl.tensor, columns: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / columns + eps)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == "silu":
        gate *= tl.sigmoid(gate)
    else:
        gate = tl.where(gate < 0, 0.0, gate * gate)
    return gate * up


@triton.jit
def _biased(sums: tl.tensor, target: tl.tuple, n: tl.tensor, n_count: tl.tensor) -> tl.tensor:
    if target.bias is not None:
        sums += tl.load(target.bias + offset(n, target.bias_stride), n < n_count).to(tl.float32)
    return sums


@triton.jit
def finish(
    sums: tl.tensor,
    target: tl.tuple,
    base: tl.tensor,
    first_n: tl.tensor,
    first_m: tl.tensor,
    n_count: tl.tensor,
    m_count: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """Add the bias to `sums` [BLOCK_N, BLOCK_M], apply the epilogue, and write at `base` elements on."""
    BLOCK_N: tl.constexpr = sums.shape[0]
    BLOCK_M: tl.constexpr = sums.shape[1]
    n, m = first_n + tl.arange(0, BLOCK_N)[:, None], first_m + tl.arange(0, BLOCK_M)[None, :]
    sums = _biased(sums, target, n, n_count)
    if EPILOGUE == "silu" or EPILOGUE == "relu2":
        gate, up = tl.split(tl.permute(tl.reshape(sums, (BLOCK_N // 2, 2, BLOCK_M)), (0, 2, 1)))
        sums = _gated(gate, up, EPILOGUE)
        n = first_n // 2 + tl.arange(0, BLOCK_N // 2)[:, None]
        n_count //= 2
    at = target.y + base + offset(m, target.row_stride) + offset(n, target.stride)
    inside = (n < n_count) & (m < m_count)
    if target.ragged is not None and EPILOGUE == "store":  # from where the sums lie, with no regrouping
        ptx.store(at, sums, inside, False)
    elif EPILOGUE == "add":  # each element gets one addition, which unlike a load needs no waiting for
        tl.atomic_add(at, sums, inside, sem="relaxed")
    else:
        tl.store(at, sums, inside)


@triton.jit
def vector_rows(BLOCK_N: tl.constexpr, EPILOGUE: tl.constexpr) -> tl.tensor:
    """The order of a tile's rows [BLOCK_N, 1]. Gates come before ups, so one thread has both of a pair."""
    row = tl.arange(0, BLOCK_N)[:, None]
    if EPILOGUE == "silu" or EPILOGUE == "relu2":
        row = row % (BLOCK_N // 2) * 2 + row // (BLOCK_N // 2)
    return row


@triton.jit
def finish_vector(
    sums: tl.tensor,
    target: tl.tuple,
    base: tl.tensor,
    first_n: tl.tensor,
    n_count: tl.tensor,
    LANES: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`finish` for one row's `sums` [BLOCK_N, 1] in the order of `vector_rows`. Each lane has a copy.

    The first lane writes, so warps never wait for each other.
    """
    BLOCK_N: tl.constexpr = sums.shape[0]
    n = first_n + vector_rows(BLOCK_N, EPILOGUE)
    sums = tl.broadcast_to(_biased(sums, target, n, n_count), (BLOCK_N, LANES))
    if EPILOGUE == "silu" or EPILOGUE == "relu2":
        gate, up = tl.split(tl.permute(tl.reshape(sums, (2, BLOCK_N // 2, LANES)), (1, 2, 0)))
        sums, n = _gated(gate, up, EPILOGUE), first_n // 2 + tl.arange(0, BLOCK_N // 2)[:, None]
        n_count //= 2
    live = (n < n_count) & (tl.arange(0, LANES)[None, :] == 0)
    ptx.store(target.y + base + offset(n, target.stride), sums, live, EPILOGUE == "add")


@triton.jit
def tile_position(
    tile: tl.tensor, n_count: tl.tensor, m_count: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """A tile's first n and m. Tiles run in bands of eight along M, so that those in flight share L2."""
    band_tiles = 8 * tl.cdiv(n_count, BLOCK_N)
    first = tile // band_tiles * 8
    height = tl.minimum(tl.cdiv(m_count, BLOCK_M) - first, 8)
    return tile % band_tiles // height * BLOCK_N, (first + tile % band_tiles % height) * BLOCK_M


def batched(source: Source, w: torch.Tensor, target: Target) -> tuple[int, tuple]:
    """The number of batches, and the first arguments of both kernels for float weights."""
    x, y = source.x, target.y
    batches, batch_strides = (len(x), (x.stride(0), y.stride(0))) if x.ndim == 3 else (1, (0, 0))
    w_strides, sharing = (w.stride(), batches // len(w)) if w.ndim == 3 else ((0, *w.stride()), 1)
    return batches, (w, w_strides, source, target, batch_strides, sharing, *w.shape[-2:])
