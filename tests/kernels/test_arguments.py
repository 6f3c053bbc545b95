"""What the public calls accept, what they give back, and what they refuse before any kernel runs."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.arrays import to_host
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


X, W, SQUARE = normal(3, 64), normal(20, 64), normal(64, 64)
PACKED = tw.quantize(W)
OVERLAPPING_ROWS = np.lib.stride_tricks.as_strided(normal(60), (3, 20), (8, 4))

REFUSALS = [
    (lambda: tw.linear(X[:, :63], PACKED), tw.ShapeError, "same K"),
    (lambda: tw.linear(X, W[:, :63]), tw.ShapeError, "same K"),
    (lambda: tw.linear(X[0, 0, ...], W), tw.ShapeError, "same K"),
    (lambda: tw.linear(X, W[0]), tw.ShapeError, r"\[N, K\]"),
    (lambda: tw.linear(normal(3, 1, 64), normal(2, 20, 64)), tw.ShapeError, "multiple of 2"),
    (lambda: tw.linear(X, PACKED, normal(19)), tw.ShapeError, "bias"),
    (lambda: tw.linear(X, PACKED, out=normal(3, 19)), tw.ShapeError, "out"),
    (lambda: tw.linear(X, PACKED, out=normal(3, 20).astype(np.float16)), tw.DTypeError, "float16"),
    (lambda: tw.linear(X, PACKED, out=np.broadcast_to(normal(20), (3, 20))), tw.ArgumentError, "read-only"),
    (lambda: tw.linear(X, PACKED, out=OVERLAPPING_ROWS), tw.ArgumentError, "share memory"),
    (lambda: tw.linear(X, PACKED, activations="int4"), tw.ArgumentError, "int4"),
    (lambda: tw.linear(X, W, activations="int8_per_token"), tw.ArgumentError, "packed"),
    (lambda: tw.linear(X.astype(np.float64), PACKED), tw.DTypeError, "float64"),
    (lambda: tw.linear(X.astype(">f4"), PACKED), tw.DTypeError, ">f4"),
    (lambda: tw.linear(X.tolist(), PACKED), tw.DTypeError, "list"),
    (lambda: tw.linear(X, None), tw.DTypeError, "NoneType"),
    (lambda: tw.linear(np.ma.array(X), PACKED), tw.DTypeError, "MaskedArray"),
    (lambda: tw.linear(torch.ones(3, 64, dtype=torch.int32), PACKED), tw.DTypeError, "int32"),
    (lambda: tw.linear(torch.ones(3, 64).to_sparse(), PACKED), tw.DTypeError, "strided"),
    (lambda: tw.linear(torch.ones(3, 64, device="meta"), PACKED), tw.TritwiseError, "meta"),
    (lambda: tw.matmul(X, W), tw.ShapeError, r"\[K, N\]"),
    (lambda: tw.matmul(X.astype(np.float16), W.T), tw.DTypeError, "float32"),
    (lambda: tw.matmul(X, W.T, accumulate=True), tw.ArgumentError, "needs one"),
    (lambda: tw.layer_norm(X, normal(63)), tw.ShapeError, "weight"),
    (lambda: tw.layer_norm(X[0, 0, ...]), tw.ShapeError, "scalar"),
    (lambda: tw.rms_norm(X, eps=-1.0), tw.ArgumentError, "eps"),
    (lambda: tw.rms_norm(X, eps=float("nan")), tw.ArgumentError, "eps"),
    (lambda: tw.to_device(X, "tpu"), tw.DeviceError, "tpu"),
    (lambda: tw.to_device(X, "cuda:99"), tw.DeviceError, "(?i)cuda"),
    (lambda: tw.PackedMatrix(W), tw.DTypeError, "quantize"),
    (lambda: tw.set_threads(0), tw.ArgumentError, "thread"),
]


@pytest.mark.parametrize(("call", "kind", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_refusal_names_the_cause(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, ValueError | TypeError)


def test_overlapping_out_is_refused_and_untouched(device):
    x, w = tw.to_device(SQUARE.copy(), device), tw.to_device(SQUARE.copy(), device)
    for call in (
        lambda: tw.linear(x, w, out=x),
        lambda: tw.linear(x, w, out=w.T),
        lambda: tw.linear(x[:2], tw.quantize(w), out=x[1:3]),
        lambda: tw.linear(x[:2], w, bias=x[3], out=x[2:4]),
        lambda: tw.matmul(x, w, out=w, accumulate=True),
        lambda: tw.layer_norm(x[:2], out=x[1:3]),
        lambda: tw.layer_norm(x, out=x.T),
        lambda: tw.rms_norm(x, x[0], out=x),
    ):
        with pytest.raises(tw.ArgumentError, match="overlaps"):
            call()
    assert np.array_equal(to_host(x), SQUARE) and np.array_equal(to_host(w), SQUARE)


def test_interleaved_views_do_not_overlap(device):
    both = tw.to_device(SQUARE.copy(), device)
    tw.linear(both[:, :32], tw.to_device(SQUARE[:32, :32], device), out=both[:, 32:])
    require_close(both[:, 32:], kernels.linear(SQUARE[:, :32], SQUARE[:32, :32]))


def test_operands_on_two_devices_are_refused(device):
    if device == "cpu":
        pytest.skip("needs a second device")
    there = tw.to_device(X, device)
    for call in (
        lambda: tw.linear(there, PACKED),
        lambda: tw.linear(X, PACKED.to(device)),
        lambda: tw.matmul(there, W.T),
    ):
        with pytest.raises(tw.DeviceError, match="to_device"):
            call()


def test_empty_dimensions(device):
    def there(*shape):
        return tw.to_device(normal(*shape), device)

    assert tuple(tw.linear(there(0, 64), PACKED.to(device)).shape) == (0, 20)
    assert tuple(tw.layer_norm(there(2, 0)).shape) == (2, 0)
    assert np.array_equal(to_host(tw.matmul(there(2, 0), there(0, 3))), np.zeros((2, 3)))
    assert np.array_equal(to_host(tw.linear(there(1, 0), there(5, 0), there(5))), normal(5)[None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_in_tensors_out(dtype):
    x, out = torch.from_numpy(X).to(dtype), torch.empty(3, 20, dtype=dtype)
    for _ in range(2):  # the second call is a replay
        for y, expected in (
            (tw.linear(x, PACKED), kernels.linear(to_host(x), PACKED.coded())),
            (tw.linear(x, torch.from_numpy(W)), kernels.linear(to_host(x), W)),
            (tw.rms_norm(x), kernels.norm(to_host(x), None, None, 1e-5, False)),
        ):
            assert y.dtype == dtype
            require_close(y, expected)
    assert tw.linear(x, PACKED, out=out) is out
    assert torch.equal(out, tw.linear(x, PACKED))


def test_a_repeated_call_reads_its_own_operands():
    for seed in range(3):
        x, w, bias = np.random.default_rng(seed).standard_normal((3, 64, 64), np.float32)
        packed = tw.quantize(w)
        require_close(tw.linear(x, packed, bias[0]), kernels.linear(x, packed.coded(), bias[0]))
        require_close(tw.linear(x.T, w, bias[0]), kernels.linear(x.T, w, bias[0]))
        require_close(tw.layer_norm(x, w[0], eps=0.1 * seed), kernels.norm(x, w[0], None, 0.1 * seed, True))


def test_writing_to_out_is_visible_to_autograd():
    leaf, saved = torch.ones(3, 20, requires_grad=True), torch.ones(3, 20)
    loss = (leaf * saved).sum()
    tw.linear(torch.from_numpy(X), PACKED, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


STEPS = st.sampled_from([1, 2, -1, -3])


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 300), STEPS, STEPS, st.booleans())
def test_any_shape_and_stride_on_the_cpu(m, n, k, row_step, step, flip):
    x = normal(3 * m, 3 * k)[::row_step, ::step][:m, :k]
    w = (normal(3 * k, 3 * n).T if flip else normal(3 * n, 3 * k))[::row_step, ::step][:n, :k]
    packed, c = tw.quantize(w), normal(3 * m, 3 * n)[::step, ::row_step][:m, :n]
    require_close(tw.linear(x, packed), kernels.linear(x, packed.coded()))
    require_close(tw.linear(x, w), kernels.linear(x, w))
    require_close(tw.layer_norm(x), kernels.norm(x, None, None, 1e-5, True))
    expected = kernels.linear(x, w, c)
    require_close(tw.matmul(x, w.T, c, accumulate=True), expected)


@pytest.mark.parametrize("size", [1e-30, 1e25, 3e37])
def test_norms_of_extreme_rows_on_the_cpu(size):
    x = normal(2, 300) * np.float32(size)
    require_close(tw.layer_norm(x), kernels.norm(x, None, None, 1e-5, True))
    require_close(tw.rms_norm(x), kernels.norm(x, None, None, 1e-5, False))


def test_kernels_allocate_nothing_the_size_of_their_operands():
    w, c = normal(2048, 2048), normal(2048, 2048)
    packed, half, x = tw.quantize(w), w.astype(bfloat16), normal(1, 2048)
    calls = [
        (lambda: tw.linear(x, packed), packed.nbytes),
        (lambda: tw.linear(x, half), half.nbytes),
        (lambda: tw.linear(x, w.T), w.nbytes),
        (lambda: tw.matmul(w[:8].T, w[8:16], c, accumulate=True), c.nbytes),
        (lambda: tw.layer_norm(c[:, :2000], out=c[:, :2000]), c.nbytes),
    ]
    for call, nbytes in calls:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < nbytes / 8


def test_a_packed_matrix_survives_pickling():
    assert np.array_equal(pickle.loads(pickle.dumps(PACKED)).dequantize(), PACKED.dequantize())


def test_import_loads_no_toolchain():
    code = "import sys, tritwise; print(*{'numba', 'torch', 'triton', 'wgpu', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("step", [1, -1])
def test_a_repeated_call_still_checks_out(wrap, step):
    memory = np.random.default_rng(0).standard_normal(256, np.float32)
    step = 1 if wrap is torch.from_numpy else step  # tensors have no negative strides
    w, x = wrap(np.eye(16, dtype=np.float32)), wrap(memory[64:80][::step])
    for start in 0, 48, 80, 200:
        out = wrap(memory[start : start + 16])
        assert tw.linear(x, w, out=out) is out
        np.testing.assert_array_equal(out, x)
    for start in 49, 64, 79:
        with pytest.raises(tw.ArgumentError, match="overlaps x"):
            tw.linear(x, w, out=wrap(memory[start : start + 16]))
    if wrap is np.asarray:
        out.flags.writeable = False
        with pytest.raises(tw.ArgumentError, match="read-only"):
            tw.linear(x, w, out=out)
