"""Strides and sizes choose among the CPU's kernels, so try many of them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close

SIZES = 1, 2, 5, 16, 17, 47, 64, 97, 130, 530


def view(rng, shape, dtype=np.float32):
    """Random values with permuted, stepped and reversed axes, among NaNs that no kernel may read."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    whole = np.full([abs(steps[axis]) * shape[axis] + 2 for axis in order], np.nan, dtype)
    inner = whole.transpose(np.argsort(order))[tuple(slice(1, -1) for _ in shape)]
    part = inner[tuple(slice(None, None, step) for step in steps)]
    part[...] = rng.standard_normal(shape)
    return part


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_dense(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        (m, n, k), batches = rng.choice(SIZES, 3), rng.integers(1, 4)
        x, w = view(rng, (batches * rng.integers(1, 3), m, k)), view(rng, (batches, n, k), dtype)
        bias, out = view(rng, (n,)), view(rng, (len(x), m, n))
        require_close(tw.linear(x, w, bias, out=out), kernels.linear(x, w, bias))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_norms(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        x = view(rng, (rng.integers(1, 4), *rng.choice(SIZES, 2)), dtype)
        weight, bias = view(rng, x.shape[-1:], dtype), view(rng, x.shape[-1:])
        expected = kernels.norm(x, weight, bias, 1e-2, True)
        out = x if rng.random() < 0.5 else view(rng, x.shape, dtype)
        require_close(tw.layer_norm(x, weight, bias, 1e-2, out), expected)


@pytest.mark.parametrize("group_size", [128, None])
def test_every_byte_of_five_trits_survives(group_size):
    trits = np.indices([3] * 5, np.float32).reshape(5, -1).T - 1
    matrix = np.hstack([np.tile(trits[:, :4], 24), np.tile(trits[:, 4:], 32)])  # see simd/fives.py
    w, x = tw.quantize(matrix, group_size=group_size), np.arange(-64, 64, dtype=np.float32)
    np.testing.assert_array_equal(w.dequantize(), matrix)
    require_close(tw.linear(x, w), matrix @ x)
