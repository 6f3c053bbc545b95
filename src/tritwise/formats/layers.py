"""What our PyTorch layers put in a `state_dict`, and so in a saved folder. It is the same on every machine.

A packed layer has the layout of `CodedMatrix`:

weight    uint8 [N, ceil(K * bits / 8)]: the codes, along K from the low bits of each byte up. Under this
          name, a model that is not packed refuses them; under another it would keep its random weights
scales    float16 or float32 [N, ceil(K / group_size)]
minimums  like scales; only if the matrix has them
coding    int64 [5]: K, bits, zero, group_size, and the index of the activation rule in RULE_NUMBERS

A training layer has its master weights, and in a transformers model also:

rounding  int64 [4]: bits, group_size (0 for the whole matrix), 1 for float16 scales, and the rule's index
"""

from collections.abc import Mapping

import numpy as np

from tritwise.coded import MIN_GROUP, CodedMatrix, Coding
from tritwise.errors import FormatError
from tritwise.plan import Rule
from tritwise.scales import all_finite

CODING, ROUNDING = "coding", "rounding"
REQUIRED, OPTIONAL = ("weight", "scales", CODING), ("minimums",)
RULE_NUMBERS: tuple[Rule, ...] = ("float", "int8", "int8_per_token")


def save_packed(matrix: CodedMatrix, activations: Rule) -> dict[str, np.ndarray]:
    numbers = matrix.columns, matrix.bits, matrix.zero, matrix.group_size, RULE_NUMBERS.index(activations)
    arrays = matrix.codes, matrix.scales, np.array(numbers, np.int64), matrix.minimums
    return {name: array for name, array in zip(REQUIRED + OPTIONAL, arrays, strict=True) if array is not None}


def load_coding(numbers: np.ndarray) -> tuple[int, int, int, int, Rule]:
    columns, bits, zero, group, rule = numbers.tolist() if numbers.shape == (5,) else [0] * 5
    if not (bits in (1, 2, 4, 8) and 0 <= zero < 1 << bits and _is_group(group, columns) and _is_rule(rule)):
        raise FormatError(f"coding is {numbers.ravel()[:8]}, which no PackedLinear has saved")
    return columns, bits, zero, group, RULE_NUMBERS[rule]


def load_packed(state: Mapping[str, np.ndarray], shape: tuple[int, int]) -> tuple[CodedMatrix, Rule]:
    columns, bits, zero, group, rule = load_coding(state[CODING])
    if columns != shape[1]:
        raise FormatError(f"it was saved with {columns} inputs, but this layer has {shape[1]}")
    codes, scales, minimums = state["weight"], state["scales"], state.get("minimums")
    coding = Coding(shape, bits, zero, group, scales.dtype)
    for name, array in (("weight", codes), ("scales", scales), ("minimums", minimums)):
        needed = shape[0], coding.row_bytes if name == "weight" else coding.groups
        if array is not None and array.shape != needed:
            raise FormatError(f"{name} has shape {array.shape}, but this layer needs {needed}")
        if array is not None and name != "weight" and not (all_finite(array) and array.dtype == scales.dtype):
            raise FormatError(f"{name} must be finite, and of the same type as scales")
    return CodedMatrix(codes, scales, columns, bits, zero, group, minimums), rule


def save_rounding(bits: int, group: int, half: bool, activations: Rule) -> np.ndarray:
    return np.array([bits, group, half, RULE_NUMBERS.index(activations)], np.int64)


def load_rounding(numbers: np.ndarray, columns: int) -> tuple[int, int, bool, Rule]:
    bits, group, half, rule = numbers.tolist() if numbers.shape == (4,) else [0] * 4
    if not (
        bits in (1, 2) and (not group or _is_group(group, columns)) and half in (0, 1) and _is_rule(rule)
    ):
        raise FormatError(f"rounding is {numbers.ravel()[:8]}, which no BitLinear has saved")
    return bits, group, bool(half), RULE_NUMBERS[rule]


def _is_group(group: int, columns: int) -> bool:
    return 0 < group <= columns and (group == columns or group % MIN_GROUP == 0)


def _is_rule(number: int) -> bool:
    return 0 <= number < len(RULE_NUMBERS)
