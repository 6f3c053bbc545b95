"""transformers and MLX folders."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers.integrations.bitnet import WeightQuant

from tests.support import containers
from tests.support.containers import edit_config, gguf_arrays, write_safetensors, write_tensors
from tests.support.models import YARN, arrays, random_model
from tests.support.opening import assert_holds, assert_refused, read_all, values
from tritwise.checkpoints import open_checkpoint


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: array for name, array in tensors.items() if array is not None}, folder / "model.safetensors"
    )


def assert_ternarised(source, model):
    checkpoint, actual = read_all(source)
    for name, weights in gguf_arrays(model).items():
        if name.startswith("blk.") and weights.ndim == 2:
            with torch.compiler.set_stance("force_eager"):
                weights = WeightQuant.apply(torch.tensor(weights)).numpy()
        np.testing.assert_allclose(actual[name], weights, rtol=1e-6, err_msg=name)
    assert checkpoint.config.rule == "int8_per_token"
    return checkpoint


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats(llama, tmp_path, dtype):
    checkpoint = assert_holds(write_safetensors(llama, tmp_path, dtype), llama)
    matrix = checkpoint.tensors["blk.0.attn_q.weight"].read()
    assert matrix.dtype.name == str(dtype).removeprefix("torch.") and not matrix.flags.writeable
    assert (checkpoint.folder, checkpoint.config.rule) == (tmp_path, "float")


def test_shards(llama, tmp_path):
    shards = sorted(write_safetensors(llama, tmp_path, shard_size="2MB").glob("*.safetensors"))
    index = tmp_path / "model.safetensors.index.json"
    assert len(shards) > 2
    for source in (tmp_path, shards[1], index, tmp_path / "config.json"):
        assert_holds(source, llama)
    shards[1].unlink()
    assert_refused(tmp_path, shards[1].name)
    index.write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    assert_refused(tmp_path, "same folder")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("weights", "bits", "group_size"), [("ternary_64", 2, 64), ("binary", 1, 256)])
def test_low_bit_floats_are_packed_without_shrinking(tmp_path, dtype, weights, bits, group_size):
    model = random_model("qwen3", weights)
    tensors = assert_holds(write_safetensors(model, tmp_path, dtype), model).tensors
    for name in ("token_embd.weight", "blk.1.ffn_down.weight"):
        matrix = tensors[name].read()
        assert (matrix.bits, matrix.group_size) == (bits, group_size)
        assert tensors[name].nbytes == matrix.codes.nbytes + matrix.scales.nbytes


@pytest.mark.parametrize("linear_class", ["autobitlinear", "bitlinear", None])
def test_packed_bitnet(bitnet, tmp_path, linear_class):
    containers.write_packed_bitnet(bitnet, tmp_path, linear_class)
    config = assert_holds(tmp_path, bitnet, rtol=2e-7).config
    assert (config.rule, config.gate) == ("int8_per_token", "relu2")


@pytest.mark.parametrize("scale", [None, [0.0], [np.nan], [1.0, 2.0]])
def test_packed_bitnet_with_a_bad_scale(bitnet, tmp_path, scale):
    name = "model.layers.1.mlp.up_proj.weight_scale"
    edit_tensors(containers.write_packed_bitnet(bitnet, tmp_path), {name: scale and np.float32(scale)})
    assert_refused(tmp_path, name)


def test_packed_bytes_without_a_quantization_config(bitnet, tmp_path):
    edit_config(containers.write_packed_bitnet(bitnet, tmp_path), quantization_config=None)
    assert_refused(tmp_path, "_proj.weight", "u8")


@pytest.mark.parametrize("weights", ["float", "bitnet"])
def test_master_weights_are_ternarised(tmp_path, weights):
    model = random_model("bitnet", weights)
    assert_ternarised(containers.write_master_weights(model, tmp_path), model)


def test_modules_that_stay_float(llama, tmp_path):
    quantization = {
        "quant_method": "bitnet",
        "modules_to_not_convert": ["lm_head", "model.layers.1", "o_proj"],
    }
    tensors = open_checkpoint(write_safetensors(llama, tmp_path, quantization_config=quantization)).tensors
    ternary = {name for name, tensor in tensors.items() if "master" in tensor.format}
    assert ternary == {
        f"blk.0.{part}.weight" for part in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"]
    }


def test_falcon_e_floats(llama, tmp_path):
    assert_ternarised(write_safetensors(llama, tmp_path / "master", is_bitnet_config=True), llama)
    unpacked = random_model("llama", "bitnet")
    assert_holds(write_safetensors(unpacked, tmp_path / "unpacked", is_bitnet_config=True), unpacked)


def test_1bitllm(tmp_path):
    model = random_model("bitnet", hidden_act="silu")
    tensors = {
        name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm"): array
        for name, array in arrays(model).items()
    }
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(32, np.float32)
    write_tensors(
        model, tmp_path, tensors, model_type="llama", architectures=["BitnetForCausalLM"], weight_bits=1
    )
    config = assert_ternarised(tmp_path, model).config
    assert (config.family, config.gate) == ("bitnet", "silu")


@pytest.mark.parametrize(("weights", "bits"), [("ternary_128", 2), ("binary", 1)])
def test_mlx(tmp_path, weights, bits):
    model = random_model("qwen3", weights)
    matrix = (
        assert_holds(containers.write_mlx(model, tmp_path, bits), model).tensors["token_embd.weight"].read()
    )
    assert (matrix.bits, matrix.zero, matrix.minimums, matrix.scales.dtype) == (bits, 1, None, np.float16)


def test_mlx_with_four_levels_and_a_module_of_its_own_width(qwen, tmp_path):
    module, scales = "model.layers.0.mlp.up_proj", np.full((512, 8), 0.25, np.float16)
    containers.write_mlx(qwen, tmp_path, 2)
    words = np.full((512, 32), 0x76543210, np.uint32)
    edit_tensors(
        tmp_path, {f"{module}.weight": words, f"{module}.scales": scales, f"{module}.biases": scales}
    )
    assert_refused(tmp_path, module, "2 bits in groups of 128")
    edit_config(tmp_path, quantization={"bits": 2, "group_size": 128, module: {"bits": 4, "group_size": 32}})
    weights = values(open_checkpoint(tmp_path).tensors["blk.0.ffn_up.weight"])
    assert (weights == 0.25 + 0.25 * (np.arange(256) % 8)).all()


def test_head(llama, tmp_path):
    tensors = arrays(llama)
    write_tensors(llama, tmp_path, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()})
    assert "output.weight" not in open_checkpoint(tmp_path).tensors
    edit_tensors(tmp_path, {"lm_head.weight": None})
    assert_refused(tmp_path, "lm_head.weight")


def test_older_spelling_of_rope_and_a_byte_order_mark(qwen, tmp_path):
    expected = open_checkpoint(write_safetensors(qwen, tmp_path)).config
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=1000000)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace(",", ",\r\n"), encoding="utf-8-sig")
    assert open_checkpoint(tmp_path).config == expected


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["MiniCPMForCausalLM"]}, "MiniCPM"),
        ({"attention_bias": True}, "attention_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": 1.5}, "hidden_size"),
        ({"num_key_value_heads": 3}, "evenly"),
        ({"num_hidden_layers": 10**9}, "blk.2."),
        ({"rope_parameters": YARN | {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "hides the rope_theta"),
        ({"rope_parameters": YARN | {"mscale": 0.7}}, "mscale"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "bitnet", "use_rms_norm": True}}, "use_rms_norm"),
    ],
    ids=str,
)
def test_settings_are_refused_by_name(qwen, tmp_path, change, word):
    assert_refused(write_tensors(qwen, tmp_path, arrays(qwen), **change), word)


@pytest.mark.parametrize(
    "name",
    ["score.weight", "model.layers.0.self_attn.q_proj.bias", "model.layers.0.mlp.up_proj.weight_scale", "x"],
)
def test_unused_tensors(qwen, tmp_path, name):
    assert_refused(write_tensors(qwen, tmp_path, arrays(qwen) | {name: np.ones(1, np.float32)}), repr(name))
