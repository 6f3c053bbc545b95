"""What a linear layer computes, whichever library's it is, as a coded matrix."""

import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tritwise import formats
from tritwise.arrays import to_host
from tritwise.backends.recipe import WHOLE, Recipe
from tritwise.coded import CodedMatrix
from tritwise.errors import ArgumentError
from tritwise.nn.bit_linear import BitLinear, round_master
from tritwise.nn.packed_linear import PackedLinear
from tritwise.plan import Rule
from tritwise.quantizer import pack_if_low_bit
from tritwise.scales import all_finite, narrowest


class Contents(NamedTuple):
    matrix: CodedMatrix
    activations: Rule
    bias: Tensor | None
    norm: nn.Module | None = None  # of the input


def low_bit_contents(layer: nn.Module) -> Contents | None:
    """None unless the layer multiplies by ternary or 1-bit weights. Only what it would round is rounded."""
    if isinstance(layer, PackedLinear):
        return Contents(layer.matrix.coded(), layer.activations, layer.bias, layer.norm)
    if isinstance(layer, BitLinear):
        return Contents(layer.coded(), layer.activations, layer.bias)
    if _is_from_transformers(layer):
        return _transformers_contents(layer)
    if type(layer) is nn.Linear and (matrix := _exactly(layer.weight)) and matrix.scales.any():
        return Contents(matrix, "float", layer.bias)  # all zeros is how adapters start, not a ternary matrix
    return None


def is_their_bitlinear(layer: Any) -> bool:
    """Whether it is transformers' training layer, and computes what our `BitLinear` does by default."""
    return _is_from_transformers(layer) and getattr(layer, "online_quant", False) and layer.rms_norm is None


def _is_from_transformers(layer: nn.Module) -> bool:
    bitnet: Any = sys.modules.get("transformers.integrations.bitnet")  # whoever has its layers has loaded it
    return bitnet is not None and isinstance(layer, bitnet.BitLinear | bitnet.AutoBitLinear)


def host_values(tensor: Tensor) -> np.ndarray:
    if tensor.is_meta:
        raise ArgumentError("Some weights are on the meta device. Load the whole model into memory first.")
    return to_host(tensor)


def _exactly(weight: Tensor) -> CodedMatrix | None:
    usable = weight.numel() and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return pack_if_low_bit(host_values(weight.contiguous())) if usable else None


def _transformers_contents(layer: Any) -> Contents | None:
    bias = layer.bias
    if getattr(layer, "online_quant", False):
        return Contents(
            round_master(layer.weight, Recipe(2, WHOLE, False)), "int8_per_token", bias, layer.rms_norm
        )
    scale = np.float32(host_values(layer.weight_scale).item())
    if isinstance(layer, nn.Linear):  # levels in floats; the scale multiplies the result, bias and all
        if (levels := _exactly(layer.weight)) is None:
            return None
        bias = None if bias is None else bias.detach().float() * float(scale)
    else:  # packed; the scale divides
        shape = layer.out_features, layer.in_features
        levels = formats.decode(host_values(layer.weight), "hf_bitnet", shape, np.float32(1))
        with np.errstate(divide="ignore"):
            scale = 1 / scale
    if not all_finite(scales := levels.scales.astype(np.float32) * scale):
        raise ArgumentError(
            f"A BitNet layer's weight_scale is {layer.weight_scale.item()}, so it is damaged."
        )
    return Contents(replace(levels, scales=narrowest(scales)), "int8_per_token", bias, layer.rms_norm)
