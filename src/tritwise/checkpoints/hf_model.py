"""A transformers or MLX folder as a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path

from tritwise.checkpoints import hybrid
from tritwise.checkpoints.checkpoint import Checkpoint, Tensor, common_rule
from tritwise.checkpoints.hadamard import Rotations
from tritwise.checkpoints.hf_config import Description, describe
from tritwise.checkpoints.hf_matrices import EMBEDDING, HEAD, MASTER, take_part, take_tensor
from tritwise.checkpoints.problems import Problem, blaming, brief
from tritwise.checkpoints.safetensors_files import INDEX, read_tensors, shard_names
from tritwise.checkpoints.stored import Stored
from tritwise.plan import Rule

CONFIG = "config.json"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
ROTATION_MANIFESTS = "hadamard*.json"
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
            tensors, rule = _tensors(text, description, rotations)
            hybrid.fold_parameters(tensors, hybrid.gains_are_offsets(stored))
        else:
            tensors, rule = _tensors(stored, description, rotations)
    if any(tensor.format.endswith(f"({MASTER})") for tensor in tensors.values()):
        notes.append("Master weights are rounded by their mean magnitude, as in training.")
    config = replace(description.config, rule=rule)
    return Checkpoint(folder, config, tensors, {}, folder, tuple(notes), rotations.by_name)


def _tensors(
    stored: dict[str, Stored], description: Description, rotations: Rotations
) -> tuple[dict[str, Tensor], Rule]:
    modules: dict[str, dict[str, Stored]] = {}
    for name, tensor in stored.items():
        if not name.endswith("rotary_emb.inv_freq"):  # a cache, which transformers too computes afresh
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = tensor
    for module in sorted(description.rotation_blocks.keys() - modules.keys()):
        raise Problem(f"{CONFIG} lists the module {brief(module)}, which has no tensors")
    _settle_head(modules, description)

    tensors, rules = {}, {}
    for module, parts in modules.items():
        renamed = gguf_name(module, description.config.recurrence is not None)
        if renamed is not None and renamed not in tensors and "weight" in parts:
            tensors[renamed], rules[renamed] = take_tensor(module, parts, description)
            if block := description.rotation_blocks.get(module):
                rotations.add(
                    renamed, tensors[renamed].shape, block, take_part(module, parts, "signs").floats()
                )
        for tensor in parts.values():
            raise Problem(
                f"it has the tensor {brief(tensor.name)}, which tritwise's {description.config.family} model "
                "does not use. Running without it would give wrong output"
            )
    return tensors, common_rule(tensors, rules, description.config.rule)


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
