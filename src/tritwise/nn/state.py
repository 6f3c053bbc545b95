"""A packed layer's `state_dict`, to and from the arrays that `formats/layers.py` lays out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tritwise.arrays import to_host
from tritwise.coded import CodedMatrix
from tritwise.errors import FormatError
from tritwise.formats import layers
from tritwise.plan import Rule


def save(matrix: CodedMatrix, activations: Rule) -> dict[str, Tensor]:
    arrays = layers.save_packed(matrix, activations)
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def load(state: Mapping[str, Tensor], shape: tuple[int, int]) -> tuple[CodedMatrix, Rule]:
    for name, tensor in state.items():
        types = {"weight": [torch.uint8], "coding": [torch.int64]}.get(name, [torch.float16, torch.float32])
        if (found := getattr(tensor, "dtype", type(tensor))) not in types:
            raise FormatError(f"{name} is {found}, but must be a tensor of {' or '.join(map(str, types))}")
    return layers.load_packed({name: to_host(tensor) for name, tensor in state.items()}, shape)
