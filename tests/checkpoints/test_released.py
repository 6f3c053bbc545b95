"""The headers of released models, rebuilt at full size over sparse files."""

import csv
import json
import re
from dataclasses import replace

import gguf
import jinja2
import numpy as np
import pytest

from tests.support.containers import write_gguf
from tests.support.models import random_model
from tritwise.checkpoints import open_checkpoint
from tritwise.checkpoints.gguf_header import read_header
from tritwise.formats import FORMATS
from tritwise.models.synthetic import BITNET_2B4T
from tritwise.models.tensors import check_tensors, required_tensors

WRONG_TEMPLATE = "{% for m in messages %}Human: {{ m.content }} BITNETAssistant: {{ eos_token }}{% endfor %}"


def write_hollow(writer, tensors):
    """`tensors` gives each name a shape, type id and size. The data is a hole, which reads as zeros."""
    for name, (shape, type_id, nbytes) in tensors.items():
        writer.add_tensor_info(name, shape, np.dtype(np.int8), nbytes, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    file = writer.fout[0]
    sizes = [file.tell(), *(nbytes for *_, nbytes in tensors.values())]
    file.truncate(sum(size + -size % 32 for size in sizes))
    writer.close()
    return writer.path


def test_bitnet_2b4t(test_data, tmp_path):
    listing = (test_data / "bitnet_2b4t_gguf_header.txt").read_text(encoding="utf-8")
    special = {128000: "<|begin_of_text|>", 128001: "<|end_of_text|>", 128009: "<|eot_id|>"}
    cut_short = {
        "tokenizer.ggml.tokens": [special.get(index, f"t{index}") for index in range(128256)],
        "tokenizer.ggml.scores": [0.0],
        "tokenizer.ggml.token_type": [1] * 128256,
        "tokenizer.ggml.merges": ["t 1"],
        "tokenizer.chat_template": WRONG_TEMPLATE,
    }
    writer = gguf.GGUFWriter(tmp_path / "ggml-model-i2_s.gguf", "bitnet-b1.58")
    for key, kind, value in re.findall(r"kv \d+: (\S+) (\S+) = (.*)", listing)[1:]:
        value = cut_short.get(key) or (value if kind == "str" else json.loads(value))
        type_of = gguf.GGUFValueType
        writer.add_key_value(key, value, type_of.UINT32 if kind == "u32" else type_of.get_type(value))
    tensors = {
        name: (shape, 0, 4 * shape[0]) if len(shape) == 1 else (shape, 36, shape[0] * shape[1] // 4 + 32)
        for name, shape in required_tensors(BITNET_2B4T)
    }
    tensors["token_embd.weight"] = (128256, 2560), 1, 128256 * 2560 * 2

    checkpoint = open_checkpoint(write_hollow(writer, tensors))
    check_tensors(checkpoint)
    for kind, count in re.findall(r"type (\w+): (\d+)", listing):
        assert sum(tensor.format.startswith(kind) for tensor in checkpoint.tensors.values()) == int(count)
    assert checkpoint.config == replace(BITNET_2B4T, norm_eps=pytest.approx(1e-5))
    metadata = checkpoint.metadata
    assert metadata["tokenizer.ggml.pre"] == "llama-bpe"
    assert (metadata["tokenizer.ggml.eos_token_id"], metadata["tokenizer.ggml.eot_token_id"]) == (
        128001,
        128009,
    )
    assert np.flatnonzero(metadata["tokenizer.ggml.token_type"] == 3).tolist() == list(special)
    turns = [{"role": "system", "content": "Be brief.\n"}, {"role": "user", "content": " Hi"}]
    template = jinja2.Template(metadata["tokenizer.chat_template"])
    prompt = template.render(messages=turns, bos_token="<s>", add_generation_prompt=True)
    assert prompt == "<s>System: Be brief.<|eot_id|>User: Hi<|eot_id|>Assistant: "


@pytest.mark.parametrize(
    ("arch", "vocabulary", "gate"),
    [
        ("bitnet", 128256, "relu2"),
        ("bitnet-b1.58", 32002, "silu"),
        ("bitnet", 9, "silu"),
        ("bitnet-25", 9, "relu2"),
    ],
)
def test_the_vocabulary_outranks_the_architecture_in_naming_the_gate(tmp_path, arch, vocabulary, gate):
    model = random_model("bitnet", vocab_size=vocabulary, hidden_size=8, intermediate_size=8)
    assert open_checkpoint(write_gguf(model, tmp_path / "m.gguf", arch=arch)).config.gate == gate


@pytest.mark.parametrize("size", ["1.7B", "4B", "8B"])
@pytest.mark.parametrize(("kind", "type_id"), [("q1_0", 41), ("q2_0", 42), ("pq2_0", 42)])
def test_bonsai(test_data, tmp_path, size, kind, type_id):
    file = f"Bonsai-{size}-Q1_0.gguf"
    real = json.loads((test_data / "bonsai_q1_0_hparams.json").read_text())[file]
    with (test_data / "bonsai_q1_0_tensors.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["file"] == file]
    writer = gguf.GGUFWriter(tmp_path / file, "qwen3")
    writer.add_block_count(real["layers"])
    writer.add_context_length(real["max_positions"])
    writer.add_embedding_length(real["hidden"])
    writer.add_feed_forward_length(real["intermediate"])
    writer.add_head_count(real["heads"])
    writer.add_head_count_kv(real["kv_heads"])
    writer.add_key_length(real["head_dim"])
    writer.add_layer_norm_rms_eps(real["rms_eps"])
    writer.add_rope_freq_base(real["rope"]["rope_theta"])
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(real["rope"]["factor"])
    writer.add_rope_scaling_orig_ctx_len(real["rope"]["original_max_position_embeddings"])
    tensors = {}
    for layer in range(real["layers"]):
        for row in rows:
            shape = tuple(map(int, row["gguf_dims"].split(",")))[::-1]
            described = (0, int(row["bytes"])) if len(shape) == 1 else (type_id, FORMATS[kind].nbytes(shape))
            tensors[row["tensor"].replace("blk.0.", f"blk.{layer}.")] = shape, *described
    path = write_hollow(writer, tensors)
    entries = {entry.name: entry for entry in read_header(path).entries}
    if "output.weight" in entries:  # two holes would be the same matrix
        with path.open("r+b") as data:
            data.seek(entries["output.weight"].offset + 5)
            data.write(b"\x01")

    checkpoint = open_checkpoint(path)
    check_tensors(checkpoint)
    config = checkpoint.config
    assert len(checkpoint.tensors) == {"1.7B": 310, "4B": 398, "8B": 399}[size]
    assert {tensor.format for tensor in checkpoint.tensors.values()} == {"f32", kind}
    assert (config.head_dim, config.vocabulary, config.rope_theta) == (
        128,
        151669,
        real["rope"]["rope_theta"],
    )
    assert config.rope_scaling.original_context == real["rope"]["original_max_position_embeddings"]
    if kind == "q1_0":
        shifts = {int(row["file_offset"]) - entries[row["tensor"]].offset for row in rows}
        assert len(shifts) == 1  # our sizes and padding put every tensor where the real file has it
