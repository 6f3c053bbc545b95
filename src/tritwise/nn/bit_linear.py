"""The training layer."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tritwise.backends.recipe import WHOLE, Recipe
from tritwise.coded import CodedMatrix
from tritwise.errors import ArgumentError
from tritwise.formats import layers
from tritwise.plan import Rule
from tritwise.quantizer import KINDS
from tritwise.scales import all_finite, narrowest
from tritwise.torch_ops import master
from tritwise.torch_ops.operands import check_rule

GroupSize = int | Literal["tensor"] | None


class BitLinear(nn.Linear):
    """`nn.Linear` that rounds its weights and inputs, and passes gradients straight through the rounding.

    The defaults are BitNet b1.58. `kind="binary"` keeps only signs. One scale, the mean magnitude, serves
    the whole "tensor", each row (`group_size=None`) or that many weights of a row. With
    `scale_dtype=torch.float16` the scales are ones that llama.cpp's types hold. `activations` is as in
    `tritwise.linear`.
    """

    saves_rounding = False  # see `_mark_in_transformers`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        kind: Literal["ternary", "binary"] = "ternary",
        group_size: GroupSize = "tensor",
        scale_dtype: torch.dtype = torch.float32,
        activations: Rule = "int8_per_token",
    ) -> None:
        recipe = make_recipe((out_features, in_features), kind, group_size, scale_dtype)
        check_rule(activations)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.activations = recipe, activations

    def forward(self, input: Tensor) -> Tensor:
        return master.linear(input, self.weight, self.bias, self.recipe, self.activations)

    def coded(self) -> CodedMatrix:
        """The rounded weights, exactly as the forward pass has them now."""
        return round_master(self.weight, self.recipe)

    @property
    def rounding(self) -> Tensor:
        """The options, as the `state_dict` of a transformers model has them."""
        return torch.from_numpy(layers.save_rounding(*self.recipe, self.activations))

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.saves_rounding:
            destination[prefix + layers.ROUNDING] = self.rounding

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *rest: Any) -> None:
        """Master weights suit any options, so this layer keeps its own."""
        others = {key: value for key, value in state_dict.items() if key != prefix + layers.ROUNDING}
        super()._load_from_state_dict(others, prefix, *rest)

    def extra_repr(self) -> str:
        bits, group, half = self.recipe
        kind, scales = "binary" if bits == 1 else "ternary", "float16" if half else "float32"
        return (
            f"{super().extra_repr()}, kind={kind}, group_size={group or 'tensor'}, scale_dtype={scales}, "
            f"activations={self.activations}"
        )


def _mark_in_transformers(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Master weights look like any floats, so a folder from `save_pretrained` has to say how to round them.

    Elsewhere the layer keeps the `state_dict` of `nn.Linear`.
    """
    if isinstance(child, BitLinear) and any(
        kind.__module__.startswith("transformers") for kind in type(parent).__mro__
    ):
        child.saves_rounding = True


nn.modules.module.register_module_module_registration_hook(_mark_in_transformers)


def make_recipe(shape: tuple[int, int], kind: str, group_size: GroupSize, scale_dtype: torch.dtype) -> Recipe:
    if kind not in tuple(KINDS):
        raise ArgumentError(f"kind is {kind!r}, but must be 'ternary' or 'binary'.")
    if scale_dtype not in (torch.float32, torch.float16):
        raise ArgumentError(f"scale_dtype is {scale_dtype!r}, but must be torch.float32 or torch.float16.")
    if group_size is None or group_size == "tensor":
        group = shape[1] if group_size is None else WHOLE
    elif type(group_size) is int and group_size > 0:
        group = group_size
    else:
        raise ArgumentError(
            f"group_size is {group_size!r}, but must be a number of weights, None or 'tensor'."
        )
    recipe = Recipe(KINDS[kind], group, scale_dtype is torch.float16)
    master.check_recipe(shape, recipe)
    return recipe


def round_master(weight: Tensor, recipe: Recipe) -> CodedMatrix:
    with torch.no_grad():
        backend, packed, _ = master.quantize(weight, recipe)
    matrix = backend.unpack(packed)
    if not all_finite(matrix.scales):
        raise ArgumentError("Some weights, or their scales, are not finite, so training has diverged.")
    return replace(matrix, scales=narrowest(matrix.scales))
