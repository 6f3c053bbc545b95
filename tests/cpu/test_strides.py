"""Strides and sizes choose among the CPU's kernels, so try many of them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.backends.cpu import dense, packed
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close
from tritwise.conformance.packed import CODINGS, random_matrix, require_product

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


def test_dense_bfloat16_on_bfloat16():
    rng = np.random.default_rng(0)
    for _ in range(200):
        m, n, k = rng.choice(SIZES[2:]), *rng.choice(SIZES, 2)
        x, w, bias = view(rng, (m, k), bfloat16), view(rng, (n, k), bfloat16), view(rng, (n,))
        bias = bias if rng.random() < 0.5 else None
        require_close(tw.linear(x, w, bias), kernels.linear(x, w, bias))


@pytest.mark.parametrize("along_n", [False, True])
@pytest.mark.parametrize("m", [5, 20, 70])
def test_bfloat16_pairs_are_summed_in_float32(m, along_n):
    """The terms cancel but for the last, of an odd K, which any narrower sum would lose."""
    rng = np.random.default_rng(0)
    half, same = rng.integers(-64, 64, (m, 300)), rng.integers(-64, 64, (130, 300))
    x = np.hstack([half, -half, np.full((m, 1), 0.25)]).astype(bfloat16)
    w = np.hstack([same, same, np.arange(130)[:, None]]).astype(bfloat16)
    y = tw.linear(x, w.T.copy().T if along_n else w)
    np.testing.assert_array_equal(y.astype(np.float32), np.tile(np.arange(130) / 4, (m, 1)))


@pytest.mark.parametrize("coding", CODINGS)
def test_packed_with_few_outputs(coding):
    rng = np.random.default_rng(0)
    for m, n, k in (5, 7, 1000), (70, 7, 517), (19, 33, 130), (60, 128, 384):
        x, w, bias = view(rng, (m, k)), random_matrix(rng, coding, n, k), view(rng, (n,))
        y = tw.linear(x, tw.PackedMatrix(w), bias, out=view(rng, (m, n)))
        require_close(y, kernels.linear(x, w, bias))
        for rule in ("int8", "int8_per_token") if n < 16 and coding.startswith("ternary") else ():
            require_product(tw.linear(x, tw.PackedMatrix(w), bias, rule), x, w, rule, bias)


@pytest.mark.parametrize("biased", [False, True])
def test_rows_that_go_in_several_batches(biased, monkeypatch):
    monkeypatch.setattr(dense, "PREPARED_BYTES", 1)
    monkeypatch.setattr(packed, "PREPARED_BYTES", 1 << 16)
    rng = np.random.default_rng(0)
    for _ in range(60):
        (m, n), k = rng.choice(SIZES, 2), rng.choice([97, 531, 1001])
        x, bias = view(rng, (m, k)), view(rng, (n,)) if biased else None
        floats, trits = view(rng, (n, k)), random_matrix(rng, "ternary", n, k)
        require_close(tw.linear(x, floats, bias), kernels.linear(x, floats, bias))
        for rule in "float", "int8_per_token":
            require_product(tw.linear(x, tw.PackedMatrix(trits), bias, rule), x, trits, rule, bias)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("center", [True, False])
def test_norms_of_rows_cut_into_pieces(center, dtype):
    rng, run = np.random.default_rng(0), tw.layer_norm if center else tw.rms_norm
    for k in 32768, 32769, 50001:
        x, weight, bias = view(rng, (3, 1, k), dtype), view(rng, (k,), dtype), view(rng, (k,))
        x[0] += np.linspace(0, 50, k).astype(dtype)  # the pieces' means differ
        x[1, :, 9000:9100] *= dtype(1e36)  # one piece's squares overflow
        x[2] *= dtype(1e30)
        expected = kernels.norm(x, weight, bias, 1e-2, center)
        for actual, row in zip(run(x, weight, bias, 1e-2, x), expected, strict=True):
            require_close(actual, row)
        x[1, 0, k - 1] = np.nan
        finite = np.isfinite(run(x))
        assert finite[::2].all() and not finite[1].any()


def test_matmul_repeats_on_new_operands():
    for seed in range(60):
        for values in range(2):  # the second call has the same strides, and is replayed
            rng = np.random.default_rng(seed)
            m, n, k = rng.choice(SIZES[:7], 3)
            a, b, out = view(rng, (m, k)), view(rng, (k, n)), view(rng, (m, n))
            a += values
            expected = kernels.linear(a, b.T, out if seed % 2 else None)
            require_close(tw.matmul(a, b, out, seed % 2), expected)
            require_close(tw.matmul(a, b), kernels.linear(a, b.T))


@pytest.mark.parametrize("coding", ["ternary", "ternary64"])
def test_many_int8_rows_that_reach_both_ends(coding):
    """Winograd's product leaves a byte room for only one of 127 and -127; see simd/crossed.py."""
    rng = np.random.default_rng(0)
    w = random_matrix(rng, coding, 200, 512)
    x = rng.choice(np.array([-3, 3], np.float32), (80, 512))
    x[:6], x[6:12], x[12:18] = 3, -3, 0
    x[18:24, 300], x[24:30, 7] = -np.inf, np.nan
    y, finite = tw.linear(x, tw.PackedMatrix(w), activations="int8"), np.isfinite(x).all(axis=1)
    assert not np.isfinite(y[~finite]).any()
    require_close(y[finite], kernels.linear(x[finite], w), 1e-4)
