"""How Qwen3.5's containers differ from a checkpoint: in the order of heads, in names, and in parameters."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tritwise.checkpoints.checkpoint import Config, Recurrence, Tensor
from tritwise.checkpoints.problems import Problem
from tritwise.checkpoints.stored import Stored
from tritwise.plan import Rotation

NOT_TEXT = re.compile(r"(model\.|language_model\.)?(visual|vision_tower|mtp)\.")
TAPS = "linear_attn.conv1d.weight"


def value_head_rows(name: str, sizes: Recurrence) -> tuple[int, int] | None:
    """Where the value heads start among a tensor's rows, and how many rows each has."""
    size, keys = sizes.head_dim, 2 * sizes.key_heads * sizes.head_dim
    layouts = {"attn_qkv": (keys, size), "ssm_conv1d": (keys, size), "attn_gate": (0, size)}
    layouts |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), (0, 1))
    return layouts.get(name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2])


def group_value_heads(
    tensors: dict[str, Tensor], config: Config, rotations: Mapping[str, Rotation]
) -> Config:
    """For a GGUF whose `ssm_out` has its columns in grouped order: bring all else into that order too."""
    sizes = config.recurrence
    if sizes is None or sizes.value_heads == sizes.key_heads:
        return config

    def grouped(tensor: Tensor, start: int, rows: int) -> Tensor:
        def order() -> np.ndarray:
            tiled = np.arange(start, tensor.shape[0]).reshape(-1, sizes.key_heads, rows)
            return np.r_[:start, tiled.swapaxes(0, 1).ravel()]

        if tensor.shape[0] != start + sizes.value_heads * rows:  # to be refused for its shape
            return tensor
        return replace(tensor, read=lambda: tensor.read()[order()])

    for name, tensor in tensors.items():
        if layout := value_head_rows(name, sizes):
            tensors[name] = grouped(tensor, *layout)
        elif name.endswith(".ssm_out.weight") and name not in rotations:
            raise Problem(f"prism.hadamard.gdn_v_grouped is set, but {name} is not rotated")
    return replace(config, recurrence=replace(sizes, grouped=True))


def text_tensors(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Without the vision tower and the draft block, and named as in a text-only model of transformers."""
    tensors: dict[str, Stored] = {}
    for name, tensor in stored.items():
        if not NOT_TEXT.match(name):
            short = re.sub(r"^(model\.)?language_model\.", r"\1", name)
            if short.endswith((".A_log", ".dt_bias")):
                short += ".weight"
            if short.endswith(TAPS) and len(tensor.shape) == 3 and 1 in tensor.shape[1:]:
                tensor = replace(tensor, shape=(tensor.shape[0], max(tensor.shape[1:])))
            if tensors.setdefault(short, tensor) is not tensor:
                raise Problem(f"it has the tensor {short[:100]!r} under two names")
    return tensors


def gains_are_offsets(stored: Mapping[str, Stored]) -> bool:
    """transformers stores a gain less 1. MLX adds the 1, and shows it only by the axes of the convolution."""
    return not any(name.endswith(TAPS) and tensor.shape[-1] == 1 for name, tensor in stored.items())


def fold_parameters(tensors: dict[str, Tensor], offsets: bool) -> None:
    """Turn safetensors' parameters into the values that the forward pass uses."""
    for name, tensor in tensors.items():
        if name.endswith(".ssm_a"):
            tensors[name] = _mapped(tensor, lambda logarithms: -np.exp(logarithms))
        elif offsets and name.endswith("norm.weight") and not name.endswith(".ssm_norm.weight"):
            tensors[name] = _mapped(tensor, lambda gains: gains + 1)


def _mapped(vector: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    @np.errstate(over="ignore")  # the decoder refuses a decay that is not finite
    def read() -> np.ndarray:
        return function(np.asarray(vector.read()))

    return replace(vector, read=read) if len(vector.shape) == 1 else vector
