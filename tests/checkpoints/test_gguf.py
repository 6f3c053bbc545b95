"""Sound GGUF files give back the model that was written; files that we would run wrongly are refused."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.containers import encode, gguf_arrays, gguf_keys, write_gguf
from tests.support.models import random_model
from tests.support.opening import assert_holds, assert_refused, values
from tritwise.checkpoints import RopeScaling, open_checkpoint
from tritwise.coded import CodedMatrix
from tritwise.errors import ModelError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mon modèle.gguf"


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    ("kind", "weights", "group_size"),
    [
        ("Q1_0", "binary", 256),
        ("Q2_0", "ternary_64", 64),
        ("Q2_0", "ternary_128", 128),
        ("Q2_0_g128", "ternary_128", 128),
        ("TQ2_0_g128", "ternary_128", 128),
        ("PQ2_0", "ternary_128", 128),
        ("PTQ1_0", "ternary_128", 128),
        ("TQ1_0", "ternary", 256),
        ("TQ2_0", "ternary", 256),
        ("F16", "ternary_64", 64),
        ("BF16", "binary", 256),
    ],
)
def test_low_bit_types(path, family, kind, weights, group_size):
    model = random_model(family, weights)
    checkpoint = assert_holds(write_gguf(model, path, kind), model)
    matrix = checkpoint.tensors["blk.0.ffn_down.weight"].read()
    assert (matrix.bits, matrix.group_size) == (1 if weights == "binary" else 2, group_size)
    assert checkpoint.config.rule == "float"


@pytest.mark.parametrize("family", ["llama", "bitnet"])
@pytest.mark.parametrize("kind", ["I2_S", "IQ2_BN"])
def test_bitnet_types_round_per_token(path, family, kind):
    model = random_model(family, "bitnet")
    config = assert_holds(write_gguf(model, path, kind, "F16"), model).config
    assert (config.rule, config.gate) == ("int8_per_token", "relu2" if family == "bitnet" else "silu")


def test_falcon_e_rounds_per_token_in_any_ternary_type(path):
    write_gguf(random_model("llama", "bitnet"), path, "TQ2_0", "F16", keys={"tokenizer.ggml.pre": "falcon_e"})
    assert open_checkpoint(path).config.rule == "int8_per_token"


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_dense_matrices_are_read_only_views(llama, path, kind):
    matrix = assert_holds(write_gguf(llama, path, kind), llama).tensors["output.weight"].read()
    assert not matrix.flags.writeable and not matrix.flags.owndata
    assert matrix.itemsize == (4 if kind == "F32" else 2)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_ordinary_types_stay_compact(llama, path, kind):
    for name, tensor in open_checkpoint(write_gguf(llama, path, kind)).tensors.items():
        if len(tensor.shape) == 2:
            matrix, original = tensor.read(), gguf_arrays(llama)[name]
            assert tensor.nbytes == matrix.codes.nbytes + matrix.scales.nbytes < 1.1 * original.size
            assert np.abs(matrix.dequantize() - original).max() < np.abs(original).max() / 7


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of maps")
def test_no_map_outlives_its_arrays(qwen, path):
    checkpoint = open_checkpoint(write_gguf(qwen, path, "Q2_0"))
    kept = [tensor.read() for tensor in checkpoint.tensors.values()]
    assert kept and os.fsencode(path) not in Path("/proc/self/maps").read_bytes()


def test_a_file_that_changes_after_opening(llama, qwen, path):
    tensor = open_checkpoint(write_gguf(llama, path)).tensors["output.weight"]
    write_gguf(qwen, path)
    with pytest.raises(ModelError, match="has changed"):
        tensor.read()


def test_split_files_open_from_any_part(qwen, path):
    write_gguf(qwen, path, "Q2_0_g128", split=9)
    parts = sorted(path.parent.iterdir())
    assert len(parts) == 3
    for source in (*parts, path.parent):
        assert_holds(source, qwen)
    parts[1].write_bytes(parts[2].read_bytes())
    assert_refused(parts[0], parts[1].name, "split.no")
    parts[1].unlink()
    assert_refused(parts[0], parts[1].name, "missing")
    assert_refused(parts[0].rename(path), "one of 3 parts")


@pytest.mark.parametrize("alignment", [1, 8, 4096])
@pytest.mark.parametrize("kind", ["Q2_0", "Q2_0_g128"])
def test_type_42_under_any_alignment(qwen, path, kind, alignment):
    assert_holds(write_gguf(qwen, path, kind, keys={"general.alignment": alignment}), qwen)


def test_type_42_of_another_size(qwen, path):
    tensors = {"blk.1.ffn_up.weight": (42, (512, 256), bytes(512 * 42))}
    assert_refused(write_gguf(qwen, path, "Q2_0", tensors=tensors), "type 42", "TL2")


@pytest.mark.parametrize(("kind", "version"), [("TQ2_0_g128", 2), ("Q2_0_g128", "TQ2_0_G128")])
def test_type_42_with_its_scale_at_the_wrong_end(qwen, path, kind, version):
    write_gguf(qwen, path, kind, keys={"general.quantization_version": version})
    assert_refused(path, "general.quantization_version")


def test_oxibonsai_keys(qwen, path):
    expected = open_checkpoint(write_gguf(qwen, path, "Q2_0")).config
    keys = dict.fromkeys(gguf_keys(qwen, "qwen3")) | gguf_keys(qwen, "llm")
    keys["llm.attention.key_length"] = None
    assert assert_holds(write_gguf(qwen, path, "TQ2_0_g128", keys=keys), qwen).config == expected


@pytest.mark.parametrize(
    ("type_id", "nbytes", "word"),
    [(38, 32768, "TL1"), (40, 18432, "NVFP4"), (13, 90112, "Q5_K"), (999, 64, "999"), (142, 33792, "pq2_0")],
)
def test_other_types_are_refused_by_name(qwen, path, type_id, nbytes, word):
    tensors = {"blk.1.ffn_up.weight": (type_id, (512, 256), bytes(nbytes))}
    assert_refused(write_gguf(qwen, path, "TQ2_0", tensors=tensors), "blk.1.ffn_up.weight", word)


@pytest.mark.parametrize("kind", ["TQ2_0", "F16"])
def test_scale_tensors_multiply(bitnet, path, kind):
    weights = gguf_arrays(bitnet)["blk.1.attn_v.weight"]
    tensors = {
        "blk.1.attn_v.weight": encode(np.sign(weights), kind),
        "blk.1.attn_v.scale": np.abs(weights).max(keepdims=True)[0],
    }
    assert_holds(write_gguf(bitnet, path, kind, "F16", tensors=tensors), bitnet)


def test_a_copy_of_the_embedding_is_tied(bitnet, path):
    embedding = gguf_arrays(bitnet)["token_embd.weight"].astype(np.float16)
    write_gguf(bitnet, path, "I2_S", "F16", arch="bitnet-25", tensors={"output.weight": embedding})
    assert_holds(path, bitnet)
    embedding[-1, -1] += 1
    write_gguf(bitnet, path, "I2_S", "F16", tensors={"output.weight": embedding})
    assert np.array_equal(values(open_checkpoint(path).tensors["output.weight"]), embedding)


def test_floats_that_are_ternary_only_in_part_stay_exact(qwen, path):
    weights = gguf_arrays(qwen)["blk.0.ffn_up.weight"].copy()
    weights[-1, -1] = 0.123
    tensors = open_checkpoint(write_gguf(qwen, path, tensors={"blk.0.ffn_up.weight": weights})).tensors
    assert np.array_equal(values(tensors["blk.0.ffn_up.weight"]), weights)
    assert isinstance(tensors["blk.1.ffn_up.weight"].read(), CodedMatrix)


def test_floats_are_packed_in_bands_that_may_differ(qwen, path, monkeypatch):
    monkeypatch.setattr("tritwise.checkpoints.stored.BAND_BYTES", 100 * 1024)
    weights = gguf_arrays(qwen)["blk.0.ffn_up.weight"].copy()
    weights[:100] = 0.5
    weights[-1, :32] *= 1.1
    write_gguf(qwen, path, tensors={"blk.0.ffn_up.weight": weights})
    matrix = open_checkpoint(path).tensors["blk.0.ffn_up.weight"].read()
    assert (matrix.bits, matrix.group_size) == (2, 32) and np.array_equal(matrix.dequantize(), weights)


def test_bytes_after_the_last_tensor(qwen, path):
    with write_gguf(qwen, path, "TQ2_0").open("ab") as file:
        file.write(bytes(1000))
    assert_holds(path, qwen)


def test_oxibonsai_files_get_their_yarn_and_tokenizer_back(path):
    sizes = {"hidden_size": 4, "head_dim": 4, "vocab_size": 151669, "max_position_embeddings": 32768}
    model = random_model("qwen3", **sizes)
    keys = {key: value for key, value in gguf_keys(model, "llm").items() if "scaling" not in key}
    checkpoint = open_checkpoint(
        write_gguf(model, path, keys=keys | dict.fromkeys(gguf_keys(model, "qwen3")))
    )
    assert checkpoint.config.rope_scaling == RopeScaling("yarn", 4, 8192, pytest.approx(1.138629))
    assert checkpoint.folder == path.parent


def test_llama_rows_with_partial_rope(llama, path):
    stored = gguf_arrays(llama, permute=True)["blk.0.attn_k.weight"]
    checkpoint = open_checkpoint(write_gguf(llama, path, keys={"llama.rope.dimension_count": 4}))
    assert np.array_equal(
        values(checkpoint.tensors["blk.0.attn_k.weight"])[64:70], stored[[64, 66, 65, 67, 68, 69]]
    )


def test_rope_settings(qwen, path):
    def scaling(**keys):
        keys = {f"qwen3.rope.scaling.{key}": value for key, value in keys.items()}
        return open_checkpoint(write_gguf(qwen, path, "Q2_0", keys=keys)).config.rope_scaling

    yarn = RopeScaling("yarn", 4, 256, pytest.approx(1.138629))
    assert scaling(finetuned=True) == yarn
    assert scaling(yarn_attn_factor=1.5, yarn_beta_fast=16.0) == replace(yarn, magnitude=1.5, fast_turns=16)
    assert scaling(type="linear") == scaling(type=None) == RopeScaling("linear", 4, 256)
    assert (
        scaling(type="none") is scaling(type="linear", factor=1.0) is scaling(type=None, factor=0.0) is None
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 3),
        ("qwen3.logit_scale", 4.0),
        ("qwen3.embedding_scale", 12.0),
        ("qwen3.expert_count", 8),
        ("qwen3.attention.sliding_window", 512),
        ("qwen3.attention.causal", False),
        ("qwen3.attention.value_length", 64),
        ("qwen3.attention.head_count", [4, 4]),
        ("qwen3.attention.head_count", 0),
        ("qwen3.rope.scaling.type", "longrope"),
        ("qwen3.rope.freq_base", float("nan")),
        ("qwen3.block_count", "2"),
        ("qwen3.block_count", None),
    ],
)
def test_keys_are_refused_by_name(qwen, path, key, value):
    assert_refused(write_gguf(qwen, path, "Q2_0", keys={key: value}), key)


def test_other_metadata_is_ignored(qwen, path):
    keys = {"quantize.imatrix.file": "x", "llama.novelty": 1, "qwen35.x": 1, "my.table": [[1, 2], ["a"]]}
    assert assert_holds(write_gguf(qwen, path, "Q2_0", keys=keys), qwen).metadata["my.table"][1] == ["a"]


def test_unknown_architecture(qwen, path):
    assert_refused(write_gguf(qwen, path, "Q2_0", arch="qwen35"), "qwen35")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("blk.0.attn_sub_norm.weight", (512,)),
        ("blk.0.attn_q_norm_in.weight", (256,)),
        ("blk.0.attn_q.bias", (512,)),
        ("blk.0.attn_q.scale", (2,)),
        ("blk.0.attn_norm.scale", (1,)),
        ("blk.2.attn_norm.weight", (256,)),
        ("rope_factors_long.weight", (64,)),
        ("blk.0.ffn_up_exps.weight", (2, 4, 8)),
        ("blk.1.attn_k.weight", (100, 256)),
        ("blk.1.ffn_norm.weight", None),
        ("token_embd.weight", None),
    ],
)
def test_unused_misshapen_and_missing_tensors(qwen, path, name, shape):
    tensor = shape and np.ones(shape, np.float32)
    assert_refused(write_gguf(qwen, path, "Q2_0", tensors={name: tensor}), name)


def test_values_that_are_not_finite(qwen, path):
    damaged = {
        "output_norm.weight": np.full(256, np.nan, np.float32),
        "blk.0.ffn_up.weight": (35, (512, 256), b"\xff" * 512 * 66),
    }
    for name, tensor in damaged.items():
        assert_refused(write_gguf(qwen, path, "TQ2_0", tensors={name: tensor}), name, "finite")
