"""A transformers or MLX folder as a checkpoint."""

import re
from pathlib import Path

import numpy as np

from tritwise import formats
from tritwise.checkpoints import hybrid
from tritwise.checkpoints.checkpoint import Checkpoint, Tensor
from tritwise.checkpoints.hadamard import Rotations
from tritwise.checkpoints.hf_config import Description, describe
from tritwise.checkpoints.problems import Problem, blaming, brief
from tritwise.checkpoints.safetensors_files import INDEX, read_tensors, shard_names
from tritwise.checkpoints.stored import FLOATS, Stored, low_bit_sample, plain, scaled
from tritwise.quantizer import ternarize_master

CONFIG = "config.json"
ROTATION_MANIFESTS = "hadamard*.json"
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
MODULES = {EMBEDDING: "token_embd", "model.norm": "output_norm", HEAD: "output"}
LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.attn_sub_norm": "attn_sub_norm",
    "self_attn.inner_attn_ln": "attn_sub_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.ffn_sub_norm": "ffn_sub_norm",
    "mlp.ffn_layernorm": "ffn_sub_norm",
    "mlp.down_proj": "ffn_down",
}
HYBRID_LAYER_TENSORS = {
    "post_attention_layernorm": "post_attention_norm.weight",
    "linear_attn.in_proj_qkv": "attn_qkv.weight",
    "linear_attn.in_proj_z": "attn_gate.weight",
    "linear_attn.in_proj_a": "ssm_alpha.weight",
    "linear_attn.in_proj_b": "ssm_beta.weight",
    "linear_attn.conv1d": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm.weight",
    "linear_attn.out_proj": "ssm_out.weight",
}
LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
MASTER = "master weights"


def open_safetensors(path: Path, master_weights: bool = False) -> Checkpoint:
    """`path` is a model's one safetensors file, or the index of its shards."""
    folder = path.parent
    files = [folder / name for name in shard_names(path)] if path.name == INDEX else [path]
    stored = read_tensors(files)
    with blaming(folder):
        if not (folder / CONFIG).exists():
            raise Problem(f"it has no {CONFIG}, which says what model {path.name} holds")
        description = describe(folder / CONFIG, master_weights)
        if not description.rotation_blocks and (manifest := next(folder.glob(ROTATION_MANIFESTS), None)):
            raise Problem(
                f"{manifest.name} says that its weights are rotated, which tritwise reads only from GGUF "
                "files and MLX packs. Use one of those"
            )
        notes, rotations = [], Rotations()
        if description.config.recurrence:
            text = hybrid.text_tensors(stored)
            if len(text) < len(stored):
                notes.append("The tensors for vision and for speculative decoding are left out.")
            tensors = _tensors(text, description, rotations)
            hybrid.fold_parameters(tensors, hybrid.gains_are_offsets(stored))
        else:
            tensors = _tensors(stored, description, rotations)
    if any(tensor.format.endswith(f"({MASTER})") for tensor in tensors.values()):
        notes.append("Master weights are made ternary by each tensor's mean magnitude, as in training.")
    return Checkpoint(folder, description.config, tensors, {}, folder, tuple(notes), rotations.by_name)


def _tensors(stored: dict[str, Stored], description: Description, rotations: Rotations) -> dict[str, Tensor]:
    modules: dict[str, dict[str, Stored]] = {}
    for name, tensor in stored.items():
        if not name.endswith("rotary_emb.inv_freq"):  # a cache, which transformers too computes afresh
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = tensor
    for module in sorted(description.rotation_blocks.keys() - modules.keys()):
        raise Problem(f"{CONFIG} lists the module {brief(module)}, which has no tensors")
    _settle_head(modules, description)

    tensors = {}
    for module, parts in modules.items():
        renamed = gguf_name(module, description.config.recurrence is not None)
        if renamed is not None and renamed not in tensors and "weight" in parts:
            tensors[renamed] = _take_tensor(module, parts, description)
            if block := description.rotation_blocks.get(module):
                rotations.add(
                    renamed, tensors[renamed].shape, block, _companion(module, parts, "signs").floats()
                )
        for tensor in parts.values():
            raise Problem(
                f"it has the tensor {brief(tensor.name)}, which tritwise's {description.config.family} model "
                "does not use. Running without it would give wrong output"
            )
    return tensors


def _settle_head(modules: dict[str, dict[str, Stored]], description: Description) -> None:
    """Leave a head only if it differs from the embedding."""
    embedding, head = modules.get(EMBEDDING, {}), modules.get(HEAD)
    if head is None and description.untied:
        raise Problem(f"it lacks the tensor {HEAD}.weight, though tie_word_embeddings is false")
    if description.bitnet and description.bitnet.online and description.bitnet.converts(HEAD):
        modules.setdefault(HEAD, dict(embedding))
    elif (
        head
        and head.keys() == embedding.keys()
        and description.rotation_blocks.get(HEAD) == description.rotation_blocks.get(EMBEDDING)
        and all(head[part].equals(embedding[part]) for part in head)
    ):
        del modules[HEAD]


def gguf_name(module: str, recurrent: bool = False) -> str | None:
    layer = LAYER.fullmatch(module)
    if layer and recurrent and layer[2] in HYBRID_LAYER_TENSORS:
        return f"blk.{layer[1]}.{HYBRID_LAYER_TENSORS[layer[2]]}"
    if layer and layer[2] in LAYER_MODULES:
        return f"blk.{layer[1]}.{LAYER_MODULES[layer[2]]}.weight"
    return f"{MODULES[module]}.weight" if module in MODULES else None


def _take_tensor(module: str, parts: dict[str, Stored], description: Description) -> Tensor:
    """Removes from `parts` what it uses."""
    weight, bitnet = parts.pop("weight"), description.bitnet
    if len(weight.shape) != 2:
        return plain(weight)
    if weight.format == "u32":
        scales, biases = (_companion(module, parts, part) for part in ("scales", "biases"))
        return _mlx(weight, scales, biases, *description.mlx_layout(weight.name.removesuffix(".weight")))
    if bitnet is None:
        return plain(weight)
    if weight.format == "u8" or "weight_scale" in parts:
        source = _companion(module, parts, "weight_scale")
        with np.errstate(divide="ignore", over="ignore"):
            scale = 1 / source.scalar() if bitnet.scale_divides else source.scalar()
        if not np.isfinite(scale):
            raise Problem(f"{brief(source.name)} is {source.scalar()}, but weights are divided by it")
        return _packed(weight, scale) if weight.format == "u8" else scaled(plain(weight), scale, source)
    converted = module != EMBEDDING and bitnet.converts(module) and (bitnet.online or module != HEAD)
    if converted and weight.format in FLOATS and (bitnet.online or low_bit_sample(weight) is None):
        label, nbytes = f"{weight.format} ({MASTER})", weight.shape[0] * (weight.shape[1] // 4 + 4)
        return weight.tensor(weight.shape, label, nbytes, lambda: ternarize_master(weight.floats()))
    return plain(weight)


def _companion(module: str, parts: dict[str, Stored], part: str) -> Stored:
    if part not in parts:
        raise Problem(f"it lacks the tensor {module}.{part}, without which packed weights mean nothing")
    return parts.pop(part)


def _packed(weight: Stored, scale: np.float32) -> Tensor:
    shape = 4 * weight.shape[0], weight.shape[1]
    return weight.tensor(
        shape, "hf_bitnet", weight.nbytes, lambda: formats.decode(weight.data(), "hf_bitnet", shape, scale)
    )


def _mlx(weight: Stored, scales: Stored, biases: Stored, bits: int, group_size: int) -> Tensor:
    rows, columns = shape = weight.shape[0], weight.shape[1] * 32 // bits
    if columns % group_size or {scales.shape, biases.shape} != {(rows, columns // group_size)}:
        raise Problem(
            f"{brief(weight.name)} has shape {weight.shape} and scales of shape {brief(scales.shape)}, "
            f"which does not fit the config's {bits} bits in groups of {group_size}"
        )
    nbytes = weight.nbytes + scales.nbytes * (1 if bits <= 2 else 2)
    return weight.tensor(
        shape,
        f"mlx ({bits}-bit)",
        nbytes,
        lambda: formats.decode(weight.data(), "mlx", shape, scales.floats(), biases.floats(), bits),
    )
