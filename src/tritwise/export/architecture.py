"""A model's config and rotations as GGUF keys, and its tensors in the order that those keys promise."""

from dataclasses import replace
from math import gcd, isclose
from typing import Any

import numpy as np

from tritwise.checkpoints import hadamard
from tritwise.checkpoints.checkpoint import Checkpoint, Config, RopeScaling, Tensor
from tritwise.checkpoints.hybrid import value_head_rows
from tritwise.checkpoints.settings import yarn_magnitude
from tritwise.coded import MIN_GROUP, CodedMatrix, HostMatrix
from tritwise.errors import ModelError
from tritwise.models.rope import rope
from tritwise.models.tensors import EMBEDDING, HEAD, ROPE_DIVISORS
from tritwise.plan import CONVOLUTION_TAPS


def architecture_name(config: Config) -> str:
    """llama.cpp runs every name that it knows with SiLU, so ReLU squared must have one that it refuses."""
    if config.gate == "silu":
        return config.family
    if config.family == "bitnet":
        return "bitnet-b1.58"
    raise ModelError(
        f"GGUF has no architecture for a {config.family} model with the activation {config.gate}."
    )


def config_keys(config: Config) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "context_length": config.context,
        "embedding_length": config.width,
        "block_count": config.layers,
        "feed_forward_length": config.ffn_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "rope.freq_base": config.rope_theta,
        "rope.dimension_count": config.rope_dims,
    }
    if config.family == "bitnet":
        keys["hidden_activation"] = config.gate
    if scaling := config.rope_scaling:
        magnitude = scaling.magnitude
        if _has_keys(scaling):
            keys["rope.scaling.type"], keys["rope.scaling.factor"] = scaling.kind, scaling.factor
            keys["rope.scaling.original_context_length"] = scaling.original_context
            magnitude /= yarn_magnitude(scaling.factor) if scaling.kind == "yarn" else 1
        if not isclose(magnitude, 1):
            keys["rope.scaling.attn_factor"] = magnitude
    if sizes := config.recurrence:
        pairs = config.rope_dims // 2  # in text every axis has the same position, so any split will do
        keys |= {
            "full_attention_interval": sizes.interval,
            "ssm.group_count": sizes.key_heads,
            "ssm.time_step_rank": sizes.value_heads,
            "ssm.state_size": sizes.head_dim,
            "ssm.inner_size": sizes.value_heads * sizes.head_dim,
            "ssm.conv_kernel": CONVOLUTION_TAPS,
            "rope.dimension_sections": np.array(
                [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0], np.int32
            ),
        }
    return {f"{architecture_name(config)}.{key}": value for key, value in keys.items()}


def _has_keys(scaling: RopeScaling) -> bool:
    """Whether llama.cpp reads keys for it. Any other scaling is written as a tensor of divisors."""
    usual = RopeScaling("yarn", scaling.factor, scaling.original_context, scaling.magnitude)
    return scaling.kind == "linear" or scaling == usual


def rope_divisors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    config = checkpoint.config
    if config.rope_scaling is None or _has_keys(config.rope_scaling):
        return {}
    own = checkpoint.tensors.get(ROPE_DIVISORS)
    scaled = rope(config, None if own is None else np.asarray(own.read())).frequencies
    divisors = rope(replace(config, rope_scaling=None)).frequencies / scaled
    return {ROPE_DIVISORS: Tensor(divisors.shape, "f32", divisors.nbytes, lambda: divisors)}


def rotation_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    rotations = checkpoint.rotations
    if not rotations:
        return {}
    by_width = {len(rotation.signs): rotation for rotation in rotations.values()}
    blocks = {rotation.block for rotation in rotations.values()}
    outputs = [name in rotations for name in checkpoint.tensors if name.endswith(".ssm_out.weight")]
    if (
        len(blocks) > 1
        or len(set(outputs)) > 1
        or any(r is not by_width[len(r.signs)] for r in rotations.values())
    ):
        raise ModelError(
            f"{checkpoint.name} has Hadamard rotations that GGUF cannot describe: it has one block size, "
            "one vector of signs for each width, and one order of heads for all layers."
        )
    tied = EMBEDDING in rotations and HEAD not in checkpoint.tensors
    keys = {
        "version": 2 if tied else 1,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "block_size": blocks.pop(),
        "sign_mode": "explicit",
        "sign_widths": np.array(list(by_width), np.int32),
        "sign_values": np.concatenate([rotation.signs for rotation in by_width.values()]).astype(np.int32),
        "weight_names": [name for name in rotations if name != EMBEDDING],
        "inverse_weight_names": [name for name in rotations if name == EMBEDDING],
        "tied_output": tied,
        "gdn_v_grouped": any(outputs),
    }
    return {hadamard.PREFIX + key: value for key, value in keys.items()}


def in_file_order(checkpoint: Checkpoint, name: str, tensor: Tensor) -> Tensor:
    """A Llama file's RoPE turns neighbouring rows, and a hybrid's has its value heads tiled."""
    config, sizes, rows = checkpoint.config, checkpoint.config.recurrence, np.arange(tensor.shape[0])
    if config.family == "llama" and name.endswith((".attn_q.weight", ".attn_k.weight")):
        turned = np.arange(config.rope_dims).reshape(2, -1).T.ravel()
        rows = rows.reshape(-1, config.head_dim)[:, np.r_[turned, config.rope_dims : config.head_dim]].ravel()
    elif sizes is None or not sizes.grouped or sizes.value_heads == sizes.key_heads:
        return tensor
    elif name.endswith(".ssm_out.weight") and name not in checkpoint.rotations:
        heads = np.arange(sizes.value_heads).reshape(sizes.key_heads, -1).T.ravel()
        return replace(tensor, read=lambda: _with_columns(tensor.read(), heads))
    elif layout := value_head_rows(name, sizes):
        start, each = layout
        rows = np.r_[:start, rows[start:].reshape(sizes.key_heads, -1, each).swapaxes(0, 1).ravel()]
    else:
        return tensor
    return replace(tensor, read=lambda: tensor.read()[rows])


def _with_columns(matrix: HostMatrix, blocks: np.ndarray) -> HostMatrix:
    """Equal blocks of columns, in this order."""

    def moved(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), len(blocks), -1)[:, blocks].reshape(array.shape)

    if not isinstance(matrix, CodedMatrix):
        return moved(matrix)
    group = gcd(matrix.group_size, matrix.columns // len(blocks))
    if group % MIN_GROUP:
        return moved(matrix.dequantize())
    matrix = matrix.regroup(group)
    minimums = None if matrix.minimums is None else moved(matrix.minimums)
    return replace(matrix, codes=moved(matrix.codes), scales=moved(matrix.scales), minimums=minimums)
