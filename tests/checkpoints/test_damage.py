"""A damaged or absurd file gets a one-line error, without a large allocation."""

import json
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import containers
from tests.support.models import random_model
from tests.support.opening import assert_refused, read_all
from tests.text.vocabularies import CHATML, byte_metadata, byte_tokenizer
from tritwise.checkpoints.gguf_header import read_header
from tritwise.checkpoints.problems import brief
from tritwise.errors import ModelError, TritwiseError
from tritwise.models.decoder import record
from tritwise.models.synthetic import TINY, random_checkpoint
from tritwise.runtime import Model
from tritwise.runtime.options import GGUF_KEYS
from tritwise.text import load_tokenizer

SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 20}
TINY_TEXT = replace(TINY, layers=1, width=64, ffn_width=64, head_dim=16, rope_dims=16)
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "é", "<|eot_id|>"],
    "tokenizer.ggml.token_type": [1, 1, 1],
}
ODD_VALUES = [0, -1, 3, 2**31, 0.0, 1e38, float("nan"), True, "", "a\nb" * 999, [1, 2], ["x"], [[1]]]


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors, keys, body=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + body


def opens_or_is_refused(source):
    try:
        record(read_all(source)[0])
    except ModelError as error:
        assert "\n" not in str(error) and len(str(error)) < 900


@pytest.fixture(scope="module")
def model():
    return random_model("bitnet", "bitnet", **SMALL)


@pytest.fixture(scope="module", params=["I2_S", "Q2_0_g128"])
def sound_gguf(request, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "sound.gguf"
    return containers.write_gguf(model, path, request.param, "Q8_0", keys=VOCABULARY)


@pytest.fixture(scope="module", params=["packed", "mlx"])
def sound_folder(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folder")
    if request.param == "mlx":
        return containers.write_mlx(random_model("qwen3", "ternary_128", **SMALL), folder, 2)
    return containers.write_packed_bitnet(model, folder)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(99), "pickle"),
        (b"\xff" * 99, "not a"),
    ],
    ids=range(5),
)
def test_impostors(tmp_path, name, content, word):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, name, word)


@pytest.mark.parametrize(
    ("start", "word"),
    [
        (header(0, 0, version=1), "version 1"),
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**60, 0), "tensors"),
        (header(0, 2**60), "keys"),
        (header(0, 1, struct.pack("<Q", 2**60)), "header"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 2**24)), "strings"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 6, 2**26)), "header"),
        (header(0, 1, text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "arrays"),
        (header(0, 1, text(b"k") + struct.pack("<I", 77)), "unknown type"),
        (header(0, 2, (text(b"k") + bytes(5)) * 2), "twice"),
        (header(0, 1, text(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
        (header(1, 0, text(b"t") + struct.pack("<I", 2**31)), "dimensions"),
        (header(1, 0, text(b"t") + struct.pack("<IQIQ", 1, 8, 0, 2**63)), "truncated"),
    ],
    ids=range(13),
)
def test_absurd_headers_in_a_large_file(tmp_path, start, word):
    path = tmp_path / "absurd.gguf"
    with path.open("wb") as file:
        file.write(start)
        file.truncate(200 << 20)
    tracemalloc.start()
    try:
        assert_refused(path, word)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_every_truncation_is_refused(sound_gguf):
    data, path = sound_gguf.read_bytes(), sound_gguf.with_name("cut.gguf")
    table_end = read_header(sound_gguf).entries[0].offset
    for length in [*range(4, table_end, 7), *range(table_end, len(data), 509), len(data) - 1]:
        path.write_bytes(data[:length])
        assert_refused(path, "truncated")


def test_a_truncated_safetensors_file(model, tmp_path):
    path = containers.write_safetensors(model, tmp_path) / "model.safetensors"
    data = path.read_bytes()
    for length in (5, 100, len(data) - 1):
        path.write_bytes(data[:length])
        assert_refused(tmp_path, "truncated")


@pytest.mark.parametrize(
    "content", ["{", "[]", "[" * 100_000, "\udcff", '{"a": ' + "9" * 9999 + "}"], ids=len
)
def test_a_damaged_config(model, tmp_path, content):
    containers.write_packed_bitnet(model, tmp_path)
    (tmp_path / "config.json").write_text(content, errors="surrogateescape", encoding="utf-8")
    assert_refused(tmp_path, "config.json", "JSON")


def mutated(data, limit, seed):
    rng, data = np.random.default_rng(seed), bytearray(data)
    for place in rng.integers(0, limit, rng.integers(1, 4)):
        data[place] = rng.choice([0, 1, 255, data[place] ^ 1 << rng.integers(8), *b"019"])
    return data


def test_fuzzed_gguf_headers(sound_gguf):
    data, path = sound_gguf.read_bytes(), sound_gguf.with_name("fuzzed.gguf")
    table_end = read_header(sound_gguf).entries[0].offset
    for seed in range(1000):
        path.write_bytes(mutated(data, table_end, seed))
        opens_or_is_refused(path)


def test_fuzzed_safetensors_headers(sound_folder):
    data, path = (sound_folder / "model.safetensors").read_bytes(), sound_folder / "fuzzed.safetensors"
    for seed in range(500):
        path.write_bytes(mutated(data, 8 + int.from_bytes(data[:8], "little"), seed))
        opens_or_is_refused(path)


def test_odd_values_of_every_gguf_key(model, tmp_path):
    scaling = [f"bitnet-b1.58.rope.scaling.{key}" for key in ("type", "factor", "attn_factor")]
    others = ["split.count", "general.quantization_version", "tokenizer.ggml.pre", "tokenizer.chat_template"]
    sound = containers.gguf_keys(model, "bitnet-b1.58") | VOCABULARY
    tensors = {
        name: values if values.ndim == 1 else containers.encode(np.sign(values), "Q2_0_g128")
        for name, values in containers.gguf_arrays(model).items()
    }
    for key in [*sound, *scaling, *others]:
        for value in ODD_VALUES:
            path = containers.write_raw_gguf(
                tmp_path / "odd.gguf", "bitnet-b1.58", sound | {key: value}, tensors
            )
            opens_or_is_refused(path)


def chats_or_is_refused(checkpoint):
    try:
        Model(checkpoint, "reference").chat([{"role": "user", "content": "a"}], 0)
        sorted(load_tokenizer(checkpoint).stops)
    except TritwiseError as error:
        assert "\n" not in str(error) and len(str(error)) < 900


@pytest.mark.parametrize("value", [*ODD_VALUES, np.arange(99), {"a": 1}], ids=lambda value: brief(value)[:9])
def test_odd_values_in_what_describes_text_and_sampling(value, tmp_path):
    sound = replace(random_checkpoint(TINY_TEXT, "f32"), metadata=byte_metadata())
    others = ["tokenizer.ggml.eos_token_id", *(f"general.sampling.{key}" for key in GGUF_KEYS.values())]
    for key in [*sound.metadata, *others]:
        chats_or_is_refused(replace(sound, metadata=sound.metadata | {key: value}))
    byte_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    for key in "chat_template", "eos_token", "pad_token", "eos_token_id", "do_sample", "top_k":
        stated = {"chat_template": CHATML, "eos_token": "a", key: value}
        for name in "tokenizer_config.json", "generation_config.json":
            (tmp_path / name).write_text(json.dumps(stated, default=np.ndarray.tolist))
        chats_or_is_refused(replace(sound, metadata={}, folder=tmp_path))


@settings(max_examples=300)
@given(data=st.data(), value=st.sampled_from([*ODD_VALUES, None, {}, {"a": 1}, 10**400]))
def test_odd_values_in_a_config(sound_folder, data, value):
    path = sound_folder / "config.json"
    original = path.read_text()
    section = config = json.loads(original)
    key = data.draw(st.sampled_from(sorted(config)))
    if isinstance(config[key], dict) and data.draw(st.booleans()):
        section, key = config[key], data.draw(st.sampled_from(sorted(config[key])))
    section[key] = value
    path.write_text(json.dumps(config))
    try:
        opens_or_is_refused(sound_folder)
    finally:
        path.write_text(original)
