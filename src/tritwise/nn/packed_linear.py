"""The frozen layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tritwise.backends.recipe import WHOLE, Recipe
from tritwise.coded import CodedMatrix
from tritwise.errors import DTypeError, FormatError, ShapeError
from tritwise.formats import layers
from tritwise.matrix import PackedMatrix
from tritwise.nn import state
from tritwise.nn.weight_view import WeightView, refuse_change
from tritwise.plan import Rule
from tritwise.torch_ops import master, packed
from tritwise.torch_ops.library import helpers
from tritwise.torch_ops.operands import check_rule

ZEROS = 0x55  # four ternary codes


class PackedLinear(nn.Linear):
    """`nn.Linear` on a frozen `PackedMatrix`. Gradients reach the input, so adapters train on top of it.

    Get one from `pack_model` or `from_matrix`. The constructor gives zeros, for `load_state_dict` to
    replace. Changing the layer's type changes its bias, and never its weights or scales.
    """

    matrix: PackedMatrix
    norm: nn.Module | None  # of the input; some of transformers' BitNet layers have one

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activations: Rule = "int8_per_token",
    ) -> None:
        master.check_recipe((out_features, in_features), Recipe(2, WHOLE, False))
        codes = np.full((out_features, -(-in_features // 4)), ZEROS, np.uint8)
        zeros = CodedMatrix(codes, np.zeros((out_features, 1), np.float16), in_features, 2, 1, in_features)
        vector = torch.zeros(out_features, device=device, dtype=dtype)
        self._set_up(PackedMatrix(zeros, vector.device), vector if bias else None, activations, vector.dtype)

    @classmethod
    def from_matrix(
        cls,
        matrix: PackedMatrix,
        bias: Tensor | None = None,
        activations: Rule = "float",
        dtype: torch.dtype | None = None,
    ) -> "PackedLinear":
        """A layer that shares `matrix`, and computes `tritwise.linear(x, matrix, bias, activations)`."""
        if not isinstance(matrix, PackedMatrix):
            raise DTypeError(f"matrix is a {type(matrix).__name__}, but must be a tritwise.PackedMatrix.")
        if bias is not None and bias.shape != matrix.shape[:1]:
            raise ShapeError(f"bias is {list(bias.shape)}, but must be [{matrix.shape[0]}].")
        layer = cls.__new__(cls)
        layer._set_up(matrix, bias, activations, dtype or torch.get_default_dtype())
        return layer

    def _set_up(
        self, matrix: PackedMatrix, bias: Tensor | None, activations: Rule, dtype: torch.dtype
    ) -> None:
        check_rule(activations)
        helpers(matrix.device.partition(":")[0])  # refuses a device that PyTorch does not share
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self.matrix, self.activations, self.dtype = matrix, activations, dtype
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.norm = None

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.matrix.device == "cuda" else self.matrix.device)

    @property
    def weight(self) -> WeightView:  # type: ignore[override]
        """The weights as a read-only tensor, which takes no memory until its values are used."""
        return WeightView(self.matrix, self.device, self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_change()
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Nothing here is trained."""

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.norm is None else self.norm(input)
        return packed.linear(x, self.matrix, self.bias, self.activations)

    def extra_repr(self) -> str:
        coding = f"bits={self.matrix.bits}, group_size={self.matrix.group_size}"
        return f"{super().extra_repr()}, {coding}, activations={self.activations}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `cuda`, `half` and the like."""
        probe = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        helpers(probe.device.type)
        self.matrix, self.dtype = self.matrix.to(probe.device), probe.dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        saved = state.save(self.matrix.coded(), self.activations)
        destination.update({prefix + name: tensor for name, tensor in saved.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict,
        prefix: str,
        metadata: dict,
        strict: bool,
        missing: list,
        unexpected: list,
        errors: list,
    ) -> None:
        keys = {prefix + name: name for name in layers.REQUIRED + layers.OPTIONAL}
        own = {name: state_dict[key] for key, name in keys.items() if key in state_dict}
        if absent := [prefix + name for name in layers.REQUIRED if name not in own]:
            missing += absent
        else:
            try:
                matrix, self.activations = state.load(own, self.matrix.shape)
                self.matrix = PackedMatrix(matrix, self.matrix.device)
            except FormatError as error:
                errors.append(f"Cannot load the PackedLinear {prefix.rstrip('.')!r}: {error}.")
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
