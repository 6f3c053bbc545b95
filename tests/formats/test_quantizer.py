import numpy as np
import pytest
from ml_dtypes import bfloat16

from tritwise import formats
from tritwise.errors import ArgumentError, DTypeError, ShapeError
from tritwise.quantizer import pack_if_low_bit, quantize_matrix

pytestmark = pytest.mark.filterwarnings("error")
GROUP_SIZES = [16, 48, 128, 4096, None, "tensor"]


def means(weights, group_size):
    """Each weight's scale."""
    if group_size == "tensor":
        return np.full(weights.shape, np.abs(weights).mean())
    size = group_size or weights.shape[1]
    parts = np.split(np.abs(weights), range(size, weights.shape[1], size), axis=1)
    return np.hstack([part.mean(axis=1, keepdims=True) + 0 * part for part in parts])


@pytest.mark.parametrize("kind", ["ternary", "binary"])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("shape", [(3, 7), (5, 129), (600, 256)])
def test_scales_by_the_mean_magnitude(kind, group_size, shape):
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    weights[0, 0] = 0
    matrix, scales = quantize_matrix(weights, kind, group_size), means(weights.astype(float), group_size)
    levels = np.clip(np.round(weights / scales), -1, 1) if kind == "ternary" else np.where(weights < 0, -1, 1)
    grouped = isinstance(group_size, int)
    assert np.array_equal(matrix.levels(), levels)
    assert matrix.scales.dtype == (np.float16 if grouped else np.float32)
    np.testing.assert_allclose(matrix.dequantize(), levels * scales, rtol=5e-4 if grouped else 1e-6)


@pytest.mark.parametrize("kind", ["ternary", "binary"])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, np.float64, np.int8])
def test_low_bit_input_is_unchanged(kind, group_size, dtype):
    rng = np.random.default_rng(1)
    levels = rng.choice([-1, 0, 1] if kind == "ternary" else [-1, 1], (4, 200))
    levels[0] *= kind == "binary"
    weights = (levels * np.float32(means(rng.uniform(1, 9, levels.shape), group_size))).astype(dtype)
    matrix = quantize_matrix(np.asfortranarray(weights), kind, group_size)
    assert np.array_equal(matrix.dequantize(), weights.astype(np.float32))
    assert matrix.scales.dtype == (np.float32 if dtype in (np.float32, np.float64) else np.float16)


@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e6, 5e37])
def test_scales_beyond_float16_stay_float32(size):
    weights = np.random.default_rng(2).normal(size=(2, 128)) * [[1], [size]]
    np.testing.assert_allclose(quantize_matrix(weights).scales, means(weights, 128)[:, :1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_transposed_matrix_of_many_pieces(dtype):
    weights = np.random.default_rng(5).normal(size=(512, 3000)).astype(dtype).T
    expected = quantize_matrix(np.ascontiguousarray(weights, np.float32)).dequantize()
    assert np.array_equal(quantize_matrix(weights).dequantize(), expected)
    assert np.array_equal(pack_if_low_bit(expected).dequantize(), expected)
    expected[-1, -1] = weights[2900, 7] = np.inf
    assert pack_if_low_bit(expected) is None
    with pytest.raises(ArgumentError, match=r"\[2900, 7\] is inf"):
        quantize_matrix(weights)


def test_rounded_groups_can_be_written_to_gguf_types():
    weights = np.random.default_rng(3).normal(size=(4, 256)) * [[1], [0.02], [2e-5], [0]]
    for kind, name in (("ternary", "q2_0"), ("binary", "q1_0")):
        matrix = quantize_matrix(weights, kind)
        again = formats.decode(formats.encode(matrix, name), name, matrix.shape)
        assert np.array_equal(again.dequantize(), matrix.dequantize())


def test_groups_of_zeros_do_not_keep_a_row_from_having_one_scale():
    weights = np.float16(np.random.default_rng(4).integers(-1, 2, (2, 512)) * [[0.5], [0.25]])
    weights[1, 128:256] = 0
    matrix = pack_if_low_bit(weights)
    assert matrix.group_size == 512 and np.array_equal(matrix.dequantize(), weights)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ArgumentError, ([[1.0, np.nan]],)),
        (ArgumentError, ([[np.inf, 0.0]], "ternary", "tensor")),
        (ArgumentError, ([[1e300]],)),
        (ArgumentError, ([[1.0]], "int4")),
        *[(ArgumentError, (np.ones((1, 64)), "ternary", size)) for size in (0, -16, 24, 16.0, True, "row")],
        (ShapeError, (np.ones(4),)),
        (ShapeError, (np.ones((0, 4)),)),
        (DTypeError, (np.ones((2, 2), complex),)),
        (DTypeError, ([[1], [1, 2]],)),
    ],
)
def test_bad_arguments(error, arguments):
    with pytest.raises(error):
        quantize_matrix(*arguments)
