"""Each format's bytes, against worked examples, released files and other people's code."""

import json

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

import tritwise as tw
from tritwise import formats
from tritwise.conformance.case import activations, require_close
from tritwise.quantizer import quantize_matrix


def spelled(text):
    """Bytes from hexadecimal, where `55*7` is a byte seven times."""
    runs = (word.partition("*") for word in text.split())
    return b"".join(bytes.fromhex(byte) * int(count or 1) for byte, _, count in runs)


def trits(text):
    return np.array(["-0+".index(sign) - 1 for sign in text], np.float32)


def example(columns, binary):
    row = np.zeros(max(columns, 34), np.float32)
    row[[0, 1, 3, 32, 33]] = 1, -1, 1, -1, 1
    return 0.5 * (np.where(row > 0, 1, -1) if binary else row)[:columns]


@pytest.mark.parametrize(
    ("name", "shape", "text", "apart"),
    [
        ("ternary_rows", (1, 48), "49 00*7 06 00*3", [[0.5]]),
        ("tq2_0_g128", (1, 128), "92 55*7 58 55*23 00 38", []),
        ("tq2_0_g128_soa", (2, 128), "00 38 00 38 92 55*7 58 55*23 92 55*7 58 55*23", []),
        ("q1_0", (1, 128), "00 38 09 00*3 02 00*11", []),
        ("q2_0", (1, 64), "00 38 92 55*7 58 55*7", []),
        ("pq2_0", (1, 128), "00 38 92 55*7 58 55*23", []),
        ("ptq1_0", (1, 128), "cc 34 80 d5 80*20 7f 7f 00 38", []),
        ("tq1_0", (1, 256), "b9 47 80 d5 80*44 7f*4 00 38", []),
        ("tq2_0", (1, 256), "52 58 55 56 55*60 00 38", []),
        ("i2_s", (1, 128), "85 25 55 95 55*28 00 00 00 3f 00*28", []),
        ("iq2_bn", (1, 64), "00 00 00 3f 46 64 55 56 55*12", []),
        ("mlx", (1, 128), "92 55*7 58 55*23", [[[0.5]], [[-0.5]]]),
        ("mlx", (1, 128), "09 00*3 02 00*11", [[[1.0]], [[-0.5]]]),
    ],
)
def test_worked_example(name, shape, text, apart):
    binary = "09" in text
    weights = np.tile(example(shape[1], binary), (shape[0], 1))
    assert np.array_equal(formats.decode(spelled(text), name, shape, *apart).dequantize(), weights)
    encoded = formats.encode(quantize_matrix(weights, "binary" if binary else "ternary"), name)
    data, *rest = encoded if apart else (encoded,)
    assert data == spelled(text)
    assert [values.tolist() for values in rest] == apart


def test_hf_bitnet_packs_distant_rows():
    column = 0.5 * trits("+-0+000-")[:, None]
    assert np.array_equal(formats.decode(b"\x56\x18", "hf_bitnet", (8, 1), 0.5).dequantize(), column)
    data, scales = formats.encode(quantize_matrix(column), "hf_bitnet")
    assert (data, scales.tolist()) == (b"\x56\x18", [0.5])


@pytest.mark.parametrize("shape", [(8, 12), (7, 5), (1, 3), (2070, 520)])
def test_hf_bitnet_matches_transformers(shape):
    import torch
    from transformers.integrations.bitnet import pack_weights

    weights = np.random.default_rng(0).integers(-1, 2, shape)
    theirs = pack_weights(torch.tensor(weights)).numpy()
    assert np.array_equal(formats.decode(theirs, "hf_bitnet", shape, 1.0).dequantize(), weights)
    assert formats.encode(quantize_matrix(weights), "hf_bitnet")[0] == theirs.tobytes()


@pytest.mark.parametrize("label", ["Q2_0_g64", "TQ1_0", "TQ2_0", "I2_S", "IQ2_BN", "Q1_0"])
def test_upstream_encoders(test_data, label):
    vectors = json.loads((test_data / "encoder_vectors.json").read_text())
    name, data = label.removesuffix("_g64"), bytes.fromhex(vectors["hex"][label])
    levels = trits(vectors["trits"])[None]
    weights = vectors["scale"] * (np.where(levels > 0, 1, -1) if name == "Q1_0" else levels)
    assert np.array_equal(formats.decode(data, name, (1, 256)).dequantize(), weights)
    assert formats.encode(quantize_matrix(weights), name) == data


@pytest.mark.parametrize("label", ["PQ2_0", "PTQ1_0", "Q2_0_g64", "I2_S", "HF_packed", "MLX_2bit"])
def test_released_bytes(test_data, device, label):
    blocks = json.loads((test_data / "real_blocks.json").read_text())
    block = next(block for block in blocks if block["format"] == label)
    name, apart = {"HF_packed": "hf_bitnet", "MLX_2bit": "mlx"}.get(label, label.removesuffix("_g64")), []
    if name == "hf_bitnet":
        apart = [np.array(block["scales"], bfloat16)]
    elif name == "mlx":
        apart = [np.frombuffer(bytes.fromhex(block[f"{key}_f16_hex"]), "<f2") for key in ("scale", "bias")]
    levels = np.array([trits(row) for row in np.atleast_1d(block["trits"])])
    codes = bytes.fromhex(block["hex"])
    matrix = formats.decode(codes + bytes.fromhex(block.get("tail_hex", "")), name, levels.shape, *apart)
    scales = np.repeat(np.float32(block["scales"]), levels.shape[1] // len(block["scales"]))
    assert np.array_equal(matrix.dequantize(), levels * scales)
    encoded = formats.encode(matrix, name)
    assert (encoded[0] if apart else encoded).startswith(codes)
    x = activations(np.random.default_rng(0), 8, levels.shape[1])
    for rows in x[:1], x:
        require_close(
            tw.linear(tw.to_device(rows, device), tw.PackedMatrix(matrix, device)),
            rows @ (levels * scales).T.astype(float),
        )


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q8_0", "Q4_0", "IQ4_NL", "Q4_K", "Q6_K"])
def test_any_bytes_decode_as_in_the_gguf_package(name):
    kind, shape = gguf.GGMLQuantizationType[name], (600, 2048)  # several pieces, the last one short
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(1).integers(0, 256, (shape[0] * shape[1] // block, block_bytes), np.uint8)
    blocks[:, {"Q4_K": [1, 3], "Q6_K": [-1], "TQ1_0": [-1], "TQ2_0": [-1]}.get(name, [1])] &= 0xBF  # finite
    data = blocks.reshape(shape[0], -1)
    assert np.array_equal(formats.decode(data, name, shape).dequantize(), gguf.dequantize(data, kind))


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_encodes_as_the_gguf_package(name):
    weights = quantize_matrix(np.random.default_rng(2).normal(size=(1100, 1024)), "ternary", 256)
    theirs = gguf.quantize(weights.dequantize(), gguf.GGMLQuantizationType[name])
    assert formats.encode(weights, name) == theirs.tobytes()


@pytest.mark.parametrize(
    ("name", "text", "weight"),
    [
        ("pq2_0", "00 38 ff*32", 1.0),
        ("q2_0", "00 38 ff*16 00 38 ff*16", 1.0),
        ("tq2_0_g128", "ff*32 00 38", 0.0),
        ("tq2_0_g128_soa", "00 38 ff*32", 0.0),
        ("ternary_rows", "ff*32", 0.0),
    ],
)
def test_code_three(name, text, weight):
    scales = [0.5] if name == "ternary_rows" else None
    assert (formats.decode(spelled(text), name, (1, 128), scales).dequantize() == weight).all()


def test_i2_s_blocks_straddle_rows():
    weights = np.random.default_rng(3).integers(-1, 2, 128 * 45)
    data = formats.encode(quantize_matrix(weights[None]), "i2_s")
    for shape in [(30, 192), (128, 45)]:
        matrix = formats.decode(data, "i2_s", shape)
        assert np.array_equal(matrix.dequantize(), weights.reshape(shape))
        assert formats.encode(matrix, "i2_s") == data


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_mlx_is_not_assumed_ternary(bits, dtype):
    rng = np.random.default_rng(4)
    words = rng.integers(0, 2**32, (3, 4 * bits), np.uint32)
    scales, biases = rng.normal(size=(2, 3, 2)).astype(dtype)
    codes = (words[..., None] >> np.arange(0, 32, bits) & 2**bits - 1).reshape(3, 2, 64)
    weights = (codes * scales.astype(float)[..., None] + biases.astype(float)[..., None]).reshape(3, 128)
    matrix = formats.decode(words, "mlx", (3, 128), scales, biases, bits)
    assert np.array_equal(matrix.dequantize(np.float64), weights)
    data, *apart = formats.encode(matrix, "mlx")
    assert data == words.tobytes()
    assert np.array_equal(np.float32(apart), np.float32([scales, biases]))
