"""PyTorch layers with ternary and 1-bit weights: one to train, and one that is frozen and packed."""

from tritwise.nn.bit_linear import BitLinear
from tritwise.nn.packed_linear import PackedLinear
from tritwise.nn.swapping import pack_model, use_bitlinear

__all__ = ["BitLinear", "PackedLinear", "pack_model", "use_bitlinear"]
