"""Qwen3.5 models in each container, with and without a Hadamard rotation."""

import copy
import json

import gguf
import numpy as np
import torch
from safetensors.numpy import save_file
from scipy.linalg import hadamard

from tests.support.containers import encode, gguf_keys, mlx_tensors, write_raw_gguf
from tests.support.models import arrays, random_model

SMALL = ("in_proj_a.weight", "in_proj_b.weight", "conv1d.weight")  # stay in floats, and are never rotated


def random_hybrid(weights="ternary_128", **overrides):
    model, rng = random_model("qwen3_5_text", weights, **overrides), np.random.default_rng(1)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # from heads that remember the whole prompt to those that forget at once
            parameter.data = (
                torch.tensor(rng.permutation(np.linspace(-6, 1, len(parameter)))).bfloat16().float()
            )
        elif is_offset_gain(name):
            parameter.data -= 1
    return model


def is_offset_gain(name):
    return name.endswith("norm.weight") and "linear_attn" not in name


def is_big(name, values):
    return values.ndim == 2 and not name.endswith(SMALL)


def signs(width):
    return np.random.default_rng(width).choice([-1, 1], width).astype(np.float32)


def unrotated(model, block, signs=signs):
    """The plain model that `model` stands for, if its big matrices are taken as stored with a rotation."""
    model = copy.deepcopy(model)
    for name, values in arrays(model).items():
        if is_big(name, values):
            turned = values.reshape(-1, block) @ hadamard(block) / np.sqrt(block)
            values[...] = turned.reshape(values.shape) * signs(values.shape[1])
    return model


def write_hybrid_gguf(model, path, kind="PQ2_0", block=None, grouped=True, keys=(), tensors=()):
    """Value heads are in llama.cpp's order, but for the columns of a rotated `ssm_out` that is `grouped`."""
    config, encoded, widths = model.config, {}, {}
    key_heads, heads, size = (
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config.num_hidden_layers)
    tiled = np.arange(heads).reshape(key_heads, -1).T.ravel()
    spread = (tiled[:, None] * size + np.arange(size)).ravel()
    for name, values in arrays(model).items():
        if "in_proj_qkv" in name or "conv1d" in name:
            values = values.squeeze()[np.r_[: 2 * key_heads * size, 2 * key_heads * size + spread]]
        elif "in_proj_z" in name:
            values = values[spread]
        elif "out_proj" in name and not (block and grouped):
            values = values[:, spread]
        elif name.endswith((*SMALL, "A_log", "dt_bias")):
            values = -np.exp(values[tiled]) if name.endswith("A_log") else values[tiled]
        elif is_offset_gain(name):
            values = values + 1
        renamed = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=[".weight", ".bias"])
        encoded[renamed] = encode(values, kind) if is_big(name, values) else values
        if is_big(name, values):
            widths[renamed] = values.shape[1]
    own = {
        "rope.dimension_count": int(config.head_dim * config.rope_parameters["partial_rotary_factor"]),
        "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    described = gguf_keys(model, "qwen35") | {f"qwen35.{key}": value for key, value in own.items()}
    if block:
        described |= _rotation_keys(widths, block, grouped)
    return write_raw_gguf(path, "qwen35", described | dict(keys), encoded | dict(tensors))


def _rotation_keys(widths, block, grouped):
    tied, distinct = "output.weight" not in widths, sorted(set(widths.values()))
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied or None,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": distinct,
        "sign_values": [int(sign) for width in distinct for sign in signs(width)],
        "weight_names": [name for name in widths if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": grouped,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def write_hybrid_mlx(model, folder, block=None, tensors=(), **changes):
    """A 2-bit pack of a model that also sees. `tensors` adds to or replaces its own, and None removes one."""
    packed, modules = {"vision_tower.patch_embed.proj.weight": np.zeros((2, 2, 2, 2), np.float32)}, []
    for name, values in arrays(model).items():
        path, own = name.removesuffix(".weight"), {name: values + 1 if is_offset_gain(name) else values}
        if "conv1d" in name:
            own = {name: values.swapaxes(1, 2).copy()}
        elif is_big(name, values):
            own = mlx_tensors(path, values, 2) | ({f"{path}.signs": signs(values.shape[1])} if block else {})
            modules.append({"path": path, "block": block, "embedding": "embed" in name, "dtype": "float16"})
        packed |= {f"language_model.{name}": values for name, values in own.items()}
    text = model.config.to_dict() | {
        "full_attention_interval": model.config.layer_types.index("full_attention") + 1
    }
    config = {"model_type": "qwen3_5", "text_config": text}
    config["quantization"] = {"bits": 2, "group_size": 128, "mode": "affine"}
    if block:
        config |= {"model_type": "prism_hadamard_qwen35", "schema_version": 2, "modules": modules}
        config |= {"tensor_namespace": "mlx-vlm-qwen3_5", "gdn_activation_layout": "grouped"}
    (folder / "config.json").write_text(json.dumps(config | changes))
    kept = {name: values for name, values in (packed | dict(tensors)).items() if values is not None}
    save_file(kept, folder / "model.safetensors", {"format": "mlx"})
    return folder
