"""Conversions keep every weight or are refused, and bad arguments never reach a decoder."""

import array
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tritwise as tw
from tritwise import formats
from tritwise.coded import CodedMatrix, pack_codes
from tritwise.errors import ArgumentError, DTypeError, FormatError, ShapeError, TritwiseError
from tritwise.formats import FORMATS

WRITABLE = [name for name, record in FORMATS.items() if record.levels]


def matrix_of(levels, scales, group_size, dtype=np.float16):
    levels = np.atleast_2d(levels)
    scales = np.array(scales, dtype).reshape(len(levels), -1)
    return CodedMatrix(
        pack_codes((levels + 1).astype(np.uint8), 2), scales, levels.shape[1], 2, 1, group_size
    )


def through(matrix, name):
    encoded = formats.encode(matrix, name)
    data, *apart = encoded if isinstance(encoded, tuple) else (encoded,)
    return formats.decode(data, name, matrix.shape, *apart)


def can_hold(weights, record):
    """The rule, stated weight by weight for a matrix without code 3."""
    if record.misfit(weights.shape):
        return False
    size = {"row": weights.shape[1], "tensor": weights.size}.get(record.group, record.group)
    for group in np.abs(weights).reshape(-1, size):
        scale = group.max()
        if set(group) - ({scale, 0} if 0 in record.levels else {scale}) or record.scale_type(scale) != scale:
            return False
    return True


@settings(max_examples=300)
@given(st.data(), st.sampled_from([16, 64, 128, 192, 256, 512]), st.sampled_from([37, 192, 256, 512]))
def test_lossless_exactly_when_possible(data, group_size, columns):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    group_size = min(group_size, columns)
    groups = -(-columns // group_size)
    choices = data.draw(st.sampled_from([[0.5], [0.5, -0.5], [0.1], [0.5, 0], [0.5, 0.25]]))
    scales = rng.choice(choices, (2, data.draw(st.sampled_from([1, groups])))) * np.ones(groups)
    levels = rng.choice(data.draw(st.sampled_from([[-1, 1], [-1, 0, 1]])), (2, columns))
    if data.draw(st.booleans()):
        levels[0, :group_size], scales[0, 0] = 0, 0.3
    matrix = matrix_of(levels, scales, group_size, data.draw(st.sampled_from([np.float16, np.float32])))
    weights = matrix.dequantize()
    for name in WRITABLE:
        record = replace(FORMATS[name], group=32) if name == "mlx" else FORMATS[name]
        if can_hold(weights, record):
            assert np.array_equal(through(matrix, name).dequantize(), weights), name
        else:
            with pytest.raises(FormatError, match="Instead"):
                formats.encode(matrix, name)


@pytest.mark.parametrize("name", WRITABLE)
def test_one_bit_matrices_go_anywhere_and_come_back(name):
    data = np.random.default_rng(0).integers(0, 256, (3, 2, 18), np.uint8)
    data[..., :2] = 0, 0x38
    assert formats.encode(through(formats.decode(data, "q1_0", (3, 256)), name), "q1_0") == data.tobytes()


@pytest.mark.parametrize("name", WRITABLE)
def test_bytes_survive_a_stay_on_each_device(device, name):
    record, weights = FORMATS[name], np.random.default_rng(2).normal(size=(19, 512))
    kind, group_size = "ternary" if 0 in record.levels else "binary", record.group
    original = tw.quantize(weights, kind, None if group_size == "row" else group_size)
    encoded = original.to_bytes(name)
    data, *apart = encoded if record.apart else (encoded,)
    keywords = dict(zip(record.apart, apart, strict=True))
    loaded = tw.PackedMatrix.from_bytes(data, name, weights.shape, **keywords).to(device)
    assert np.array_equal(loaded.dequantize(), original.dequantize())
    np.testing.assert_equal(loaded.to_bytes(name), encoded)


@pytest.mark.parametrize("name", WRITABLE)
def test_code_three_is_kept_or_refused(name):
    matrix = matrix_of(np.resize([1, -1, 2, 1], 256), 0.5, 256)
    if 2 in FORMATS[name].levels:
        assert np.array_equal(through(matrix, name).dequantize(), matrix.dequantize())
    else:
        with pytest.raises(FormatError, match=r"Weight \[0, 2\] is 1 .* try .*pq2_0"):
            formats.encode(matrix, name)


@pytest.mark.parametrize("name", ["q1_0", "q2_0", "pq2_0", "tq2_0"])
@pytest.mark.parametrize(("scales", "run"), [([1, 1, 2, 2], 2), ([1, 1, 1, 1], 4), ([1, 1, 0.0, -0.0], 1)])
def test_repeated_scales_merge_and_the_bytes_survive(name, scales, run):
    record = FORMATS[name]
    shape = 9, 4 * record.group
    data = np.random.default_rng(1).integers(0, 256, record.nbytes(shape), np.uint8)
    record.parts(data)[1][:] = [3] * 32 + scales
    matrix = formats.decode(data, name, shape)
    assert matrix.group_size == run * record.group
    assert formats.encode(matrix, name) == data.tobytes()


@pytest.mark.parametrize("columns", [1, 7, 16, 37])
def test_ternary_rows_ignores_and_clears_its_padding(columns):
    words = np.full((2, -(-columns // 16)), 0x55555555, np.uint32)
    matrix = formats.decode(words, "ternary_rows", (2, columns), [1.5, -2])
    assert matrix.dequantize().tolist() == [[1.5] * columns, [-2] * columns]
    data, scales = formats.encode(matrix, "ternary_rows")
    assert int.from_bytes(data, "little").bit_count() == 2 * columns and scales.tolist() == [1.5, -2]


def test_refusals_give_the_value_the_rule_and_the_way_out():
    with pytest.raises(FormatError, match=r"K is 2432, but tq2_0 needs a multiple of 256.* q2_0"):
        formats.encode(matrix_of(np.ones(2432), 1, 2432), "tq2_0")
    with pytest.raises(FormatError, match=r"1\.2188547.* not a float16.* i2_s.*group_size=64"):
        formats.encode(matrix_of(np.ones(128), 1.2188548, 128, np.float32), "q2_0")
    with pytest.raises(FormatError, match="not written"):
        formats.encode(matrix_of(np.ones(128), 1, 128), "q8_0")


def test_any_buffer_will_do():
    data = bytes([0, 0x38, *range(16)])
    expected = formats.decode(data, "q2_0", (1, 64)).dequantize()
    doubled = np.frombuffer(data, np.uint8).repeat(2)
    swapped = np.frombuffer(data, "<u2").astype(">u2")
    for form in (bytearray(data), array.array("H", data), doubled[::2], doubled.data[::2], swapped):
        assert np.array_equal(formats.decode(form, "Q2_0", [np.int64(1), 64]).dequantize(), expected)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (FormatError, (bytes(17), "q2_0", (1, 64))),
        (FormatError, (bytes(19), "q2_0", (1, 64))),
        (FormatError, (bytes(18), "q2_0", (2**62, 2**62))),
        (FormatError, (bytes(18), "q3", (1, 64))),
        (FormatError, (b"\x00\x7c" + bytes(16), "q2_0", (1, 64))),
        (FormatError, (bytes(4), "ternary_rows", (1, 16), [1e39])),
        (FormatError, (bytes(12), "mlx", (1, 32), [1.0], [1.0], 3)),
        (ShapeError, (bytes(18), "q2_0", (64, 1))),
        (ShapeError, (b"", "q2_0", (0, 64))),
        (ShapeError, (bytes(18), "q2_0", (64,))),
        (ShapeError, (bytes(8), "ternary_rows", (2, 16), np.ones(3))),
        (ShapeError, (bytes(8), "mlx", (1, 32), np.ones(4), np.ones(4))),
        (ShapeError, (bytes(8), "mlx", (1, 32), np.ones(2), np.ones(1))),
        (DTypeError, ("text", "q2_0", (1, 64))),
        (DTypeError, (np.zeros(9, np.float16), "q2_0", (1, 64))),
        (DTypeError, (bytes(18), "q2_0", (1.0, 64))),
        (DTypeError, (bytes(18), None, (1, 64))),
        (DTypeError, (bytes(4), "ternary_rows", (1, 16), np.ones(1, np.uint16))),
        (DTypeError, (bytes(4), "ternary_rows", (1, 16), bytes(4))),
        (ArgumentError, (bytes(4), "ternary_rows", (1, 16))),
        (ArgumentError, (bytes(8), "mlx", (1, 32), [1.0])),
        (ArgumentError, (bytes(18), "q2_0", (1, 64), [1.0])),
        (ArgumentError, (bytes(18), "q2_0", (1, 64), None, None, 2)),
    ],
)
def test_bad_arguments(error, arguments):
    with pytest.raises(error):
        formats.decode(*arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
@given(seed=st.integers(0, 10**6), rows=st.integers(1, 5))
def test_random_bytes_decode_to_finite_scales_or_are_refused(name, seed, rows):
    record, rng, shape = FORMATS[name], np.random.default_rng(seed), (rows, 256)
    apart = rng.integers(0, 2**16, (len(record.apart), rows, 1), np.uint16).view(np.float16)
    try:
        matrix = formats.decode(rng.bytes(record.nbytes(shape)), name, shape, *apart)
    except TritwiseError as error:
        assert "finite" in str(error)
    else:
        assert np.isfinite(matrix.dequantize(np.float64)).all()
        if record.levels and name != "hf_bitnet":
            assert np.array_equal(through(matrix, name).dequantize(np.float64), matrix.dequantize(np.float64))
