import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise.backends.reference import kernels
from tritwise.conformance.case import require_close


def pair(*shape, dtype=np.float32):
    host = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return host, tw.to_device(host, "webgpu")


@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0), st.sampled_from([np.float32, np.float16]))
def test_views_are_numpys(data, shape, dtype):
    host, array = pair(*shape, dtype=dtype)
    key = data.draw(basic_indices(shape, allow_newaxis=True))
    host, array = np.asarray(host[key]), array[key]
    order = data.draw(st.permutations(range(host.ndim)))
    host, array = host.transpose(order), array.transpose(order)
    np.testing.assert_array_equal(np.asarray(array), host, strict=True)
    np.testing.assert_array_equal(np.asarray(array.T), host.T, strict=True)
    if host.size:
        rows = data.draw(st.sampled_from([n for n in range(1, host.size + 1) if host.size % n == 0]))
        expected, reshaped = host.reshape(rows, 1, -1), array.reshape(rows, 1, -1)
        np.testing.assert_array_equal(np.asarray(reshaped), expected, strict=True)
        assert (reshaped.buffer is array.buffer) == np.shares_memory(expected, host)


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda x: x[3], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[[0, 1]], tw.DTypeError),
        (lambda x: x[True], tw.DTypeError),
        (lambda x: x.reshape(5, -1), tw.ShapeError),
        (lambda x: x.reshape(-3, -4), tw.ShapeError),
        (lambda x: x.transpose(0, 0), tw.ShapeError),
        (lambda x: np.asarray(x, copy=False), tw.ArgumentError),
    ],
)
def test_what_is_no_view_is_refused(use, error):
    with pytest.raises(error):
        use(pair(3, 4)[1])


def test_reversed_and_many_axes():
    host, x = pair(3, 3, 3, 3, 3, 20)
    w, weights = pair(7, 20)
    key = (*[slice(None, None, -2)] * 5, slice(None, None, -1))
    require_close(tw.rms_norm(x[key]), kernels.norm(host[key], None, None, 1e-5, False))
    require_close(tw.linear(x[key], weights[::-1]), kernels.linear(host[key], w[::-1]))


def test_out_may_share_a_buffer_with_the_inputs():
    host, whole = pair(12, 8)
    tw.matmul(whole[:2], whole[2:10], out=whole[10:])
    require_close(whole[10:], kernels.linear(host[:2], host[2:10].T))
    tw.layer_norm(whole[:2], whole[2], whole[3], out=whole[10:])
    require_close(whole[10:], kernels.norm(host[:2], host[2], host[3], 1e-5, True))
    np.testing.assert_array_equal(np.asarray(whole[:10]), host[:10])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_16_bit_results_round_as_numpys(dtype):
    """Ties, subnormals and overflow too. Each result is 0 plus a float32 bias."""
    rng = np.random.default_rng(0)
    bits = rng.integers(90 << 23, 150 << 23, 4000, np.uint32)
    bits[::2] &= 0xFFFFF000 if dtype is np.float16 else 0xFFFF8000
    values = np.append(bits.view(np.float32), np.float32([65519.9, 65520, 3.4e38, np.inf, np.nan, 2.0**-25]))
    values[::3] *= -1
    x, w = np.zeros((1, 4), dtype), np.zeros((len(values), 4), np.float32)
    y = tw.linear(*(tw.to_device(each, "webgpu") for each in (x, w, values)))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.asarray(y)[0].astype(float), values.astype(dtype).astype(float))


def test_the_training_rule_rounds_exactly_at_any_scale():
    """Inputs that lie within an ulp of a tie show any error in the scale."""
    rng = np.random.default_rng(0)
    tops = np.exp(rng.uniform(-14, 60, (32, 1))).astype(np.float32)
    x = ((rng.integers(-127, 127, (32, 256)) + 0.5) * tops / 127).astype(np.float32)
    x[:, :1] = tops
    w = tw.quantize(np.eye(256, dtype=np.float32), "ternary")
    y = tw.linear(tw.to_device(x, "webgpu"), w.to("webgpu"), activations="int8_per_token")
    np.testing.assert_allclose(np.asarray(y), kernels.round_activations(x, "int8_per_token"), rtol=1e-6)
