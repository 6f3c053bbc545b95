"""GGUF files with random weights and the shapes of released models, in the types that each program wants."""

from dataclasses import replace
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tritwise.checkpoints.checkpoint import Config, Recurrence
from tritwise.coded import CodedMatrix
from tritwise.formats import FORMATS, encode
from tritwise.models.synthetic import SHAPES
from tritwise.models.tensors import EMBEDDING, HEAD
from tritwise.plan import CONVOLUTION_TAPS, Rotation

# The GGUF id of each type, and the finest coding that it holds. Released Q2_0 files too have a scale per 128.
TYPES = {
    "q1_0": (41, "binary"),
    "q2_0": (42, "ternary"),
    "pq2_0": (142, "ternary"),
    "tq2_0": (35, "ternary_256"),
    "iq2_bn": (135, "ternary_tensor"),
    "i2_s": (36, "ternary_tensor"),
}
FLOAT_IDS = {"f32": 0, "f16": 1, "bf16": 30}


def model_file(folder: Path, shape: str, kind: str, layers: int | None = None, rotated: bool = False) -> Path:
    """Write the file unless it is there already. `rotated` keeps the shape's rotation, if it has one."""
    rotated = rotated and bool(SHAPES[shape]().rotations)
    path = folder / f"{shape}-{kind}{'-rotated' * rotated}{f'-{layers}-layers' if layers else ''}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(partial := path.with_suffix(".partial"), shape, kind, layers, rotated)
        partial.replace(path)
    return path


def _write(path: Path, shape: str, kind: str, layers: int | None, rotated: bool) -> None:
    type_id, coding = TYPES[kind]
    checkpoint = SHAPES[shape](coding=coding)
    config = replace(checkpoint.config, layers=layers or checkpoint.config.layers)
    tensors = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith("blk.") or int(name.split(".")[1]) < config.layers
    }
    # llama.cpp knows 2B4T's layers only as "bitnet", and runs them with another activation of the same cost.
    official = config.family == "bitnet" and kind in ("i2_s", "iq2_bn")
    writer = gguf.GGUFWriter(path, "bitnet-b1.58" if official else config.family)
    _add_config(writer, config)
    _add_tokenizer(writer, config)
    if rotated:
        _add_rotations(writer, {name: each for name, each in checkpoint.rotations.items() if name in tensors})
    for name, tensor in tensors.items():
        dense = tensor.format in FLOAT_IDS
        nbytes = tensor.nbytes if dense else FORMATS[kind].nbytes(tensor.shape)
        stored = FLOAT_IDS[tensor.format] if dense else type_id
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.int8), nbytes, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        data = tensor.read()
        coded = isinstance(data, CodedMatrix)
        writer.write_tensor_data(np.frombuffer(encode(data, kind), np.int8) if coded else data.view(np.int8))
    writer.close()


def _add_config(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.rope_dims)
    writer.add_vocab_size(config.vocabulary)
    if scaling := config.rope_scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.kind))
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
    if config.recurrence:
        _add_recurrence(writer, config.recurrence)


def _add_recurrence(writer: gguf.GGUFWriter, sizes: Recurrence) -> None:
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(sizes.interval)
    writer.add_ssm_conv_kernel(CONVOLUTION_TAPS)
    writer.add_ssm_state_size(sizes.head_dim)
    writer.add_ssm_group_count(sizes.key_heads)
    writer.add_ssm_time_step_rank(sizes.value_heads)
    writer.add_ssm_inner_size(sizes.value_heads * sizes.head_dim)


def _add_rotations(writer: gguf.GGUFWriter, rotations: dict[str, Rotation]) -> None:
    distinct, tied = list(dict.fromkeys(rotations.values())), HEAD not in rotations
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": distinct[0].block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": [len(each.signs) for each in distinct],
        "sign_values": [int(sign) for each in distinct for sign in each.signs],
        "weight_names": [name for name in rotations if name != EMBEDDING],
        "inverse_weight_names": [EMBEDDING],
        "gdn_v_grouped": True,
    }
    for key, value in keys.items():
        writer.add_key_value(f"prism.hadamard.{key}", value, gguf.GGUFValueType.get_type(value))


def _add_tokenizer(writer: gguf.GGUFWriter, config: Config) -> None:
    """Made-up words, as many as the real vocabulary has, so that loading and detokenising cost as much."""
    alphabet = sorted(ByteLevel.alphabet())
    spellings = chain.from_iterable(product("Ġ" + ascii_lowercase, repeat=length) for length in (2, 3, 4))
    words = ["".join(letters) for letters in islice(spellings, config.vocabulary - len(alphabet) - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, *words, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (config.vocabulary - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(config.vocabulary - 1)
    writer.add_eos_token_id(config.vocabulary - 1)
    writer.add_add_bos_token(False)
