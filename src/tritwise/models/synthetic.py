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

from tritwise.checkpoints.checkpoint import Checkpoint, Config, Recurrence, RopeScaling, Tensor
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.models.tensors import EMBEDDING, HEAD, Shape, required_tensors
from tritwise.plan import Rotation

LOGIT_SPREAD = 2.0
_RATES, _TAPS = ("ssm_alpha.weight", "ssm_beta.weight"), "ssm_conv1d.weight"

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
TINY_HYBRID = replace(
    TINY,
    family="qwen35",
    layers=3,
    rope_dims=16,
    recurrence=Recurrence(interval=2, key_heads=2, value_heads=4, head_dim=128, grouped=True),
)
BONSAI2_2B = Config(
    family="qwen35",
    layers=24,
    width=2048,
    ffn_width=6144,
    heads=8,
    kv_heads=2,
    head_dim=256,
    vocabulary=248320,
    context=262144,
    norm_eps=1e-6,
    gate="silu",
    rule="float",
    rope_theta=1e7,
    rope_dims=64,
    recurrence=Recurrence(interval=4, key_heads=16, value_heads=16, head_dim=128, grouped=True),
)
BONSAI2_27B = replace(
    BONSAI2_2B,
    layers=64,
    width=5120,
    ffn_width=17408,
    heads=24,
    kv_heads=4,
    recurrence=Recurrence(interval=4, key_heads=16, value_heads=48, head_dim=128, grouped=True),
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
    config: Config,
    coding: str = "ternary",
    *,
    head: str | None = None,
    rates: str = "f32",
    tied: bool = True,
    block: int | None = None,
    seed: int = 0,
) -> Checkpoint:
    """`coding` names the projections' entry in CODINGS, `head` that of the embedding and the head, and
    `rates` that of DeltaNet's two small projections. With `block`, all but those two are rotated.
    """
    shapes = dict(required_tensors(config))
    if not tied:
        shapes[HEAD] = shapes[EMBEDDING]

    def tensor(index: int, name: str, shape: Shape) -> Tensor:
        outer = name in (EMBEDDING, HEAD)
        kind = (head or coding) if outer else rates if name.endswith(_RATES) else coding
        if len(shape) == 1 or name.endswith(_TAPS):
            kind = "f32"

        def read() -> HostMatrix:
            rng = np.random.Generator(np.random.SFC64([seed, index]))
            if name.endswith("ssm_a"):  # some heads forget within a token, and others remember thousands
                return -np.exp(rng.permutation(np.linspace(-7, 2, shape[0]))).astype(np.float32)
            if len(shape) == 1:
                return rng.uniform(0.75, 1.25, shape).astype(np.float32)
            return CODINGS[kind].draw(rng, shape, (LOGIT_SPREAD if outer else 1) / sqrt(shape[1]))

        return Tensor(shape, kind, CODINGS[kind].nbytes(shape), read)

    tensors = {name: tensor(index, name, shape) for index, (name, shape) in enumerate(shapes.items())}
    return Checkpoint(Path("random"), config, tensors, rotations=_rotations(shapes, block) if block else {})


def _rotations(shapes: dict[str, Shape], block: int) -> dict[str, Rotation]:
    widths = {name: s[1] for name, s in shapes.items() if len(s) == 2 and not name.endswith((*_RATES, _TAPS))}
    by_width = {
        width: Rotation(np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width), block)
        for width in set(widths.values())
    }
    return {name: by_width[width] for name, width in widths.items()}


# Released models. Pass `coding="binary"` for the 1-bit Bonsai of the same shape.
SHAPES: dict[str, Callable[..., Checkpoint]] = {
    "bonsai-1.7b": partial(random_checkpoint, BONSAI_1_7B),
    "bonsai-8b": partial(random_checkpoint, BONSAI_8B, tied=False),
    "bitnet-2b4t": partial(random_checkpoint, BITNET_2B4T, coding="ternary_tensor", head="f16"),
    "bonsai2-2b": partial(random_checkpoint, BONSAI2_2B, block=512),
    "bonsai2-27b": partial(random_checkpoint, BONSAI2_27B, rates="bf16", tied=False, block=1024),
    "tiny": partial(random_checkpoint, TINY),
    "tiny-hybrid": partial(random_checkpoint, TINY_HYBRID, block=128),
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
