"""Write a model of `tests.support.models` into each container, with other people's writers.

Each function returns the path to open. Packed types that the `gguf` package cannot encode come from our
own encoders, which `tests/formats` holds to upstream bytes.
"""

import copy
import json

import gguf
import numpy as np
import torch
from safetensors.numpy import save_file
from transformers.integrations.bitnet import pack_weights

from tests.support.models import arrays, is_projection
from tritwise import formats
from tritwise.quantizer import pack_if_low_bit

# Our name for the format, and its id. The legacy files used 42 for groups of 128.
FORK_TYPES = {
    "Q1_0": ("q1_0", 41),
    "Q2_0": ("q2_0", 42),
    "Q2_0_g128": ("pq2_0", 42),
    "TQ2_0_g128": ("tq2_0_g128", 42),
    "PQ2_0": ("pq2_0", 142),
    "PTQ1_0": ("ptq1_0", 143),
    "I2_S": ("i2_s", 36),
    "IQ2_BN": ("iq2_bn", 135),
}


def write_safetensors(model, folder, dtype=torch.float32, shard_size="1GB", **config):
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    edit_config(folder, **config)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_tensors(model, folder, tensors, **config):
    model.config.save_pretrained(folder)
    edit_config(folder, **config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_master_weights(model, folder):
    quantization = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    return write_safetensors(model, folder, torch.bfloat16, quantization_config=quantization)


def write_packed_bitnet(model, folder, linear_class=None):
    """`model` has "bitnet" weights. The scale multiplies for "autobitlinear", and otherwise divides."""
    tensors = arrays(model)
    for name in filter(is_projection, list(tensors)):
        scale = np.abs(tensors[name]).max(keepdims=True)[0]
        tensors[name] = pack_weights(torch.tensor(tensors[name] / scale).to(torch.int8)).numpy()
        tensors[name + "_scale"] = scale if linear_class == "autobitlinear" else 1 / scale
    quantization = {"quant_method": "bitnet"} | ({"linear_class": linear_class} if linear_class else {})
    return write_tensors(model, folder, tensors, quantization_config=quantization)


def write_mlx(model, folder, bits):
    """`model` has "ternary" weights for 2 bits, or "binary" ones for 1."""
    tensors = arrays(model)
    for name, weights in list(tensors.items()):
        if weights.ndim == 2:
            tensors |= mlx_tensors(name.removesuffix(".weight"), weights, bits)
    layout = {"group_size": 128, "bits": bits}
    return write_tensors(model, folder, tensors, quantization=layout, quantization_config=layout)


def mlx_tensors(module, weights, bits):
    groups = weights.reshape(len(weights), -1, 128)
    biases = -np.abs(groups).max(axis=2)
    scales = -biases * (2 if bits == 1 else 1)
    codes = ((groups - biases[..., None]) / scales[..., None]).astype(np.uint32)
    fields = codes.reshape(len(weights), -1, 32 // bits) << np.arange(0, 32, bits, np.uint32)
    return {
        f"{module}.weight": fields.sum(axis=2, dtype=np.uint32),
        f"{module}.scales": scales.astype(np.float16),
        f"{module}.biases": biases.astype(np.float16),
    }


def gguf_arrays(model, permute=False):
    """Under GGUF's names. `permute` orders q and k rows as llama.cpp's converter does for Llama."""
    config, tensors = model.config, {}
    arch = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, values in arrays(model).items():
        name = name.replace(".attn_sub_norm", ".inner_attn_ln").replace(".ffn_sub_norm", ".ffn_layernorm")
        if permute and name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = values
    return tensors


def gguf_keys(model, arch):
    config, rope = model.config, model.config.rope_parameters
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("yarn", "linear"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return {f"{arch}.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.model": "none"}


def write_gguf(model, path, kind="F32", head_kind=None, arch=None, keys=(), tensors=(), split=0):
    """`kind` is the projections' type, and by default the embedding's and head's too.

    `keys` and `tensors` add to or replace the model's own, and None removes one. A tensor is an array, or
    (type id, shape, bytes). `split` is the most tensors in one file.
    """
    arch = arch or {"bitnet": "bitnet-b1.58"}.get(model.config.model_type, model.config.model_type)
    encoded = {}
    for name, values in gguf_arrays(model, permute=arch == "llama").items():
        own_kind = kind if name.startswith("blk.") else head_kind or kind
        encoded[name] = values if values.ndim == 1 else encode(values, own_kind)
    version = {"general.quantization_version": "TQ2_0_G128" if kind == "TQ2_0_g128" else 2}
    return write_raw_gguf(
        path, arch, gguf_keys(model, arch) | version | dict(keys), encoded | dict(tensors), split
    )


def encode(values, kind):
    if kind in FORK_TYPES:
        name, type_id = FORK_TYPES[kind]
        return type_id, values.shape, formats.encode(pack_if_low_bit(np.ascontiguousarray(values)), name)
    type_id = gguf.GGMLQuantizationType[kind]
    return type_id, values.shape, gguf.quantize(values, type_id).tobytes()


def write_raw_gguf(path, arch, keys, tensors, split=0):
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=split)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            type_id, shape, data = tensor
            writer.add_tensor(name, np.frombuffer(data, np.int8), raw_shape=shape, raw_dtype=type_id)
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
