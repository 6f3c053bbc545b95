"""The public kernels, defined. Results are float64."""

import numpy as np

from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.plan import Rule

INT8_BLOCK = 32
SLAB_WEIGHTS = 1 << 22  # in float64 at a time


def to_float64(w: HostMatrix) -> np.ndarray:
    return w.dequantize(np.float64) if isinstance(w, CodedMatrix) else w.astype(np.float64)


def round_activations(x: np.ndarray, rule: Rule) -> np.ndarray:
    """The values that stand in for `x` under a rule.

    "int8_per_token" is exact, and its arithmetic is float32, as in training. "int8" is llama.cpp's
    rounding, which a back end must match in accuracy but need not copy.
    """
    if rule == "float":
        return x.astype(np.float64)
    if rule == "int8_per_token":
        x = x.astype(np.float32)
        scale = np.float32(127) / np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(1e-5))
        return np.clip(np.rint(x * scale), -128, 127) / scale.astype(np.float64)
    columns = x.shape[-1]
    padded = np.zeros((*x.shape[:-1], columns + -columns % INT8_BLOCK))
    padded[..., :columns] = x
    blocks = padded.reshape(-1, INT8_BLOCK)
    step = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 1e-300)
    return (np.rint(blocks / step) * step).reshape(padded.shape)[..., :columns]


@np.errstate(invalid="ignore", divide="ignore")  # non-finite rows stay non-finite, quietly
def linear(x: np.ndarray, w: HostMatrix, bias: np.ndarray | None = None, rule: Rule = "float") -> np.ndarray:
    if isinstance(w, np.ndarray) and w.ndim == 3:
        y = np.stack([linear(rows, w[batch // (len(x) // len(w))]) for batch, rows in enumerate(x)])
    else:
        rounded = round_activations(x, rule if isinstance(w, CodedMatrix) else "float")
        step = max(1, SLAB_WEIGHTS // w.shape[1])
        slabs = (w[first : first + step] for first in range(0, w.shape[0], step))
        y = np.concatenate([rounded @ to_float64(slab).T for slab in slabs], axis=-1)
    return y if bias is None else y + bias.astype(np.float64)


@np.errstate(invalid="ignore", divide="ignore")
def norm(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, eps: float, center: bool
) -> np.ndarray:
    y = x.astype(np.float64)
    if center:
        y -= y.mean(-1, keepdims=True)
    y /= np.sqrt(np.square(y).mean(-1, keepdims=True) + eps)
    if weight is not None:
        y *= weight.astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


@np.errstate(invalid="ignore")
def hadamard(x: np.ndarray, block: int) -> np.ndarray:
    """Each run of `block` values times H[i, j] = (-1)^popcount(i & j) / sqrt(block), its own inverse."""
    y = x.astype(np.float64)
    for bit in range(block.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << bit)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return y.reshape(x.shape) / np.sqrt(block)
