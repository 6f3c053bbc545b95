"""A GGUF model as a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from tritwise.checkpoints.checkpoint import Checkpoint, Config, Tensor
from tritwise.checkpoints.gguf_config import draft_test, read_config
from tritwise.checkpoints.gguf_tensors import read_headers, stored_tensors
from tritwise.checkpoints.hadamard import EMBEDDING, HEAD, gguf_rotations
from tritwise.checkpoints.hybrid import group_value_heads
from tritwise.checkpoints.problems import blaming
from tritwise.checkpoints.repairs import repair_bitnet, repair_oxibonsai
from tritwise.checkpoints.stored import plain, scaled

PROJECTION_SCALE = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.scale")


def open_gguf(path: Path) -> Checkpoint:
    with blaming(path):
        headers = read_headers(path)
        metadata = headers[0].metadata
        notes = list(repair_oxibonsai(metadata))
        is_draft = draft_test(metadata)  # an unknown architecture says more than its tensor types would
        stored = stored_tensors(headers, is_draft)
        if len(stored) < sum(len(header.entries) for header in headers):
            notes.append("The draft block for speculative decoding is left out.")
        config = read_config(metadata, stored)
        rotations, grouped = gguf_rotations(metadata, stored, is_draft)

        head = stored.get(HEAD)
        if head and rotations.get(HEAD) is rotations.get(EMBEDDING) and head.equals(stored[EMBEDDING]):
            del stored[HEAD]
            rotations.pop(HEAD, None)
            notes.append("The output head is a copy of the embedding, so the two share memory.")
        tensors = {name: plain(tensor) for name, tensor in stored.items()}
        for name, tensor in stored.items():
            weight = name.removesuffix(".scale") + ".weight"
            if PROJECTION_SCALE.fullmatch(name) and weight in tensors:
                tensors[weight] = scaled(tensors[weight], tensor.scalar(), tensor)
                del tensors[name]
        if grouped:
            config = group_value_heads(tensors, config, rotations)
        if config.family == "llama":
            for name, matrix in tensors.items():
                if name.endswith((".attn_q.weight", ".attn_k.weight")):
                    tensors[name] = _pairs_to_halves(matrix, config)
            if config.rule == "int8_per_token":
                notes.append("This Llama is stored as a BitNet, so activations are rounded per token.")
        if config.family == "bitnet":
            notes += [f"The file is taken to use the activation {config.gate}.", *repair_bitnet(metadata)]
    # oxibonsai's files say nothing of a tokenizer, and expect its tokenizer.json beside them.
    folder = path.parent if "llm.block_count" in metadata and "tokenizer.ggml.model" not in metadata else None
    return Checkpoint(headers[0].file.path, config, tensors, metadata, folder, tuple(notes), rotations)


def _pairs_to_halves(tensor: Tensor, config: Config) -> Tensor:
    """Llama files order each head's rows so that RoPE turns neighbours. This restores the original order."""
    rows, size, turned = tensor.shape[0], config.head_dim, config.rope_dims

    def order() -> np.ndarray:
        in_head = np.r_[0:turned:2, 1:turned:2, turned:size]
        return (np.arange(0, rows, size)[:, None] + in_head).reshape(-1)

    if rows % size:  # to be refused for its shape
        return tensor
    return replace(tensor, read=lambda: tensor.read()[order()])
