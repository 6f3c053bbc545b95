"""Models with random weights, for checking and timing back ends without a download.

Each matrix keeps the size of its input, so activations stay near 1 at any depth, and logits spread
by about `LOGIT_SPREAD`. Tensors are made when they are read, the same every time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import log, prod, sqrt
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tritwise.checkpoints.checkpoint import Checkpoint, Config, RopeScaling, Tensor
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.models.tensors import EMBEDDING, HEAD, Shape, required_tensors

LOGIT_SPREAD = 2.0

TINY = Config(
    family="llama",
    layers=2,
    width=256,
    ffn_width=512,
    heads=4,
    kv_heads=2,
    head_dim=64,
    vocabulary=509,
    context=2048,
    norm_eps=1e-5,
    gate="silu",
    rule="float",
    rope_theta=1e4,
    rope_dims=64,
)
_YARN = RopeScaling("yarn", factor=4, original_context=8192, magnitude=1 + 0.1 * log(4))
BONSAI_1_7B = Config(
    family="qwen3",
    layers=28,
    width=2048,
    ffn_width=6144,
    heads=16,
    kv_heads=8,
    head_dim=128,
    vocabulary=151669,
    context=32768,
    norm_eps=1e-6,
    gate="silu",
    rule="float",
    rope_theta=1e6,
    rope_dims=128,
    rope_scaling=_YARN,
)
BONSAI_8B = replace(
    BONSAI_1_7B,
    layers=36,
    width=4096,
    ffn_width=12288,
    heads=32,
    context=65536,
    rope_scaling=replace(_YARN, original_context=16384),
)
BITNET_2B4T = Config(
    family="bitnet",
    layers=30,
    width=2560,
    ffn_width=6912,
    heads=20,
    kv_heads=5,
    head_dim=128,
    vocabulary=128256,
    context=4096,
    norm_eps=1e-5,
    gate="relu2",
    rule="int8_per_token",
    rope_theta=5e5,
    rope_dims=128,
)


@dataclass(frozen=True)
class _Codes:
    """Random codes with a mean level of zero, and scales that differ from group to group."""

    bits: int
    zero: int
    group_size: int | None  # None: one float32 scale for the whole matrix
    level_spread: float
    minimums: bool = False

    def nbytes(self, shape: Shape) -> int:
        scales = -(-shape[1] // self.group_size) * (1 + self.minimums) if self.group_size else 2
        return shape[0] * (-(-shape[1] * self.bits // 8) + 2 * scales)

    def draw(self, rng: np.random.Generator, shape: Shape, spread: float) -> CodedMatrix:
        rows, columns = shape
        row_bytes = -(-columns * self.bits // 8)
        words = rng.bit_generator.random_raw(-(-rows * row_bytes // 8))
        if self.bits == 2:  # code 3 becomes 1, so half of the weights are zero
            words &= ~((words << 1) & np.uint64(0xAAAAAAAAAAAAAAAA))
        codes = words.view(np.uint8)[: rows * row_bytes].reshape(rows, row_bytes)
        group_size, scale = min(self.group_size or columns, columns), spread / self.level_spread
        if self.group_size:
            scales = _pool_rows(
                rng, rows, -(-columns // group_size), lambda n: rng.uniform(0.7, 1.3, n), scale
            )
        else:
            scales = np.full((rows, 1), np.float16(scale * rng.uniform(0.7, 1.3)), np.float32)
        minimums = scales * np.float16(((1 << self.bits) - 1) / 2) if self.minimums else None
        return CodedMatrix(codes, scales, columns, self.bits, self.zero, group_size, minimums)


@dataclass(frozen=True)
class _Floats:
    dtype: type

    def nbytes(self, shape: Shape) -> int:
        return prod(shape) * np.dtype(self.dtype).itemsize

    def draw(self, rng: np.random.Generator, shape: Shape, spread: float) -> np.ndarray:
        return _pool_rows(rng, shape[0], shape[1], rng.standard_normal, spread, self.dtype)


CODINGS: dict[str, _Codes | _Floats] = {
    "binary": _Codes(bits=1, zero=1, group_size=128, level_spread=1),
    "ternary": _Codes(bits=2, zero=1, group_size=128, level_spread=sqrt(0.5)),
    "ternary_64": _Codes(bits=2, zero=1, group_size=64, level_spread=sqrt(0.5)),
    "ternary_256": _Codes(bits=2, zero=1, group_size=256, level_spread=sqrt(0.5)),
    "ternary_tensor": _Codes(bits=2, zero=1, group_size=None, level_spread=sqrt(0.5)),
    "4bit": _Codes(bits=4, zero=0, group_size=32, level_spread=4.6, minimums=True),
    "8bit": _Codes(bits=8, zero=128, group_size=32, level_spread=74),
    "f16": _Floats(np.float16),
    "bf16": _Floats(ml_dtypes.bfloat16),
    "f32": _Floats(np.float32),
}


def random_checkpoint(
    config: Config, coding: str = "ternary", *, head: str | None = None, tied: bool = True, seed: int = 0
) -> Checkpoint:
    """`coding` names the projections' entry in CODINGS, and `head` that of the embedding and the head."""
    shapes = dict(required_tensors(config))
    if not tied:
        shapes[HEAD] = shapes[EMBEDDING]

    def tensor(index: int, name: str, shape: Shape) -> Tensor:
        outer = name in (EMBEDDING, HEAD)
        kind = "f32" if len(shape) == 1 else (head or coding) if outer else coding

        def read() -> HostMatrix:
            rng = np.random.Generator(np.random.SFC64([seed, index]))
            if len(shape) == 1:
                return rng.uniform(0.75, 1.25, shape).astype(np.float32)
            return CODINGS[kind].draw(rng, shape, (LOGIT_SPREAD if outer else 1) / sqrt(shape[1]))

        return Tensor(shape, kind, CODINGS[kind].nbytes(shape), read)

    tensors = {name: tensor(index, name, shape) for index, (name, shape) in enumerate(shapes.items())}
    return Checkpoint(Path("random"), config, tensors)


# Released models. Pass `coding="binary"` for the 1-bit Bonsai of the same shape.
SHAPES: dict[str, Callable[..., Checkpoint]] = {
    "bonsai-1.7b": partial(random_checkpoint, BONSAI_1_7B),
    "bonsai-8b": partial(random_checkpoint, BONSAI_8B, tied=False),
    "bitnet-2b4t": partial(random_checkpoint, BITNET_2B4T, coding="ternary_tensor", head="f16"),
    "tiny": partial(random_checkpoint, TINY),
}


def _pool_rows(
    rng: np.random.Generator,
    rows: int,
    columns: int,
    draw: Callable[[int], np.ndarray],
    scale: float,
    dtype: type = np.float16,
) -> np.ndarray:
    """Rows cut from one run of draws, each at its own offset: uncorrelated, and as quick as a copy."""
    pool: np.ndarray = (scale * draw(4 * rows + columns)).astype(dtype)
    return sliding_window_view(pool, columns)[rng.choice(4 * rows, rows, replace=False)]
