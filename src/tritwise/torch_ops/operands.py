"""The checks and the forward pass that products with packed and with master weights share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritwise.arrays import beside
from tritwise.backends.base import Backend, Packed
from tritwise.errors import ArgumentError, ShapeError
from tritwise.ops import RULES
from tritwise.torch_ops.library import as_rows, helpers_for


def check_rule(activations: Any) -> None:
    if activations not in RULES:
        raise ArgumentError(f"activations is {activations!r}, but must be one of {', '.join(RULES)}.")


def check_operands(backend: Backend, x: Tensor, shape: Sequence[int], bias: Tensor | None, rule: str) -> None:
    n, k = shape
    check_rule(rule)
    beside(backend, x, "x")
    if not x.ndim or x.shape[-1] != k:
        raise ShapeError(f"x is {list(x.shape)}, but the weights are {[n, k]}: both must end in the same K.")
    if bias is not None and beside(backend, bias, "bias").shape != (n,):
        raise ShapeError(f"bias is {list(bias.shape)}, but must be [{n}].")


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Rows of results, with the leading axes of x."""
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1).detach()  # autograd must not see a view


def product(
    backend: Backend, x: Tensor, w: Packed, bias: Tensor | None, activations: str, dtype: torch.dtype
) -> Tensor:
    """x [..., K] @ w.T + bias, as `dtype`. Gradients must be off."""
    check_operands(backend, x, w.coding.shape, bias, activations)
    if not x.numel():
        return x.new_empty(*x.shape[:-1], w.coding.shape[0], dtype=dtype)
    return shaped_like(helpers_for(x).product(backend, as_rows(x), w, bias, activations, dtype), x)
