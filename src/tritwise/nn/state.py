"""A packed layer in a `state_dict`. The layout is that of `CodedMatrix`, and the same on every machine.

weight    uint8 [N, ceil(K * bits / 8)]: the codes, along K from the low bits of each byte up. Under this
          name, a model that is not packed refuses them; under another it would keep its random weights
scales    float16 or float32 [N, ceil(K / group_size)]
minimums  like scales; only if the matrix has them
coding    int64 [5]: K, bits, zero, group_size, and the index of the activation rule in RULE_NUMBERS
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tritwise.arrays import to_host
from tritwise.coded import MIN_GROUP, CodedMatrix, Coding
from tritwise.errors import FormatError
from tritwise.plan import Rule
from tritwise.scales import all_finite

REQUIRED, OPTIONAL = ("weight", "scales", "coding"), ("minimums",)
RULE_NUMBERS: tuple[Rule, ...] = ("float", "int8", "int8_per_token")


def save(matrix: CodedMatrix, activations: Rule) -> dict[str, Tensor]:
    numbers = matrix.columns, matrix.bits, matrix.zero, matrix.group_size, RULE_NUMBERS.index(activations)
    arrays = matrix.codes, matrix.scales, np.array(numbers, np.int64), matrix.minimums
    named = zip(REQUIRED + OPTIONAL, arrays, strict=True)
    return {name: torch.from_numpy(array.copy()) for name, array in named if array is not None}


def load(state: Mapping[str, Tensor], shape: tuple[int, int]) -> tuple[CodedMatrix, Rule]:
    for name, tensor in state.items():
        types = {"weight": [torch.uint8], "coding": [torch.int64]}.get(name, [torch.float16, torch.float32])
        if (found := getattr(tensor, "dtype", type(tensor))) not in types:
            raise FormatError(f"{name} is {found}, but must be a tensor of {' or '.join(map(str, types))}")
    codes, scales, numbers, minimums = (to_host(state.get(name)) for name in REQUIRED + OPTIONAL)
    columns, bits, zero, group, rule = numbers.tolist() if numbers.shape == (5,) else [0] * 5
    grouped = group == columns or (0 < group < columns and group % MIN_GROUP == 0)
    if not (bits in (1, 2, 4, 8) and 0 <= zero < 1 << bits and grouped and 0 <= rule < len(RULE_NUMBERS)):
        raise FormatError(f"coding is {numbers}, which no PackedLinear has saved")
    if columns != shape[1]:
        raise FormatError(f"it was saved with {columns} inputs, but this layer has {shape[1]}")
    coding = Coding(shape, bits, zero, group, scales.dtype)
    for name, array in (("weight", codes), ("scales", scales), ("minimums", minimums)):
        needed = shape[0], coding.row_bytes if name == "weight" else coding.groups
        if array is not None and array.shape != needed:
            raise FormatError(f"{name} has shape {array.shape}, but this layer needs {needed}")
        if array is not None and name != "weight" and not (all_finite(array) and array.dtype == scales.dtype):
            raise FormatError(f"{name} must be finite, and of the same type as scales")
    return CodedMatrix(codes, scales, columns, bits, zero, group, minimums), RULE_NUMBERS[rule]
