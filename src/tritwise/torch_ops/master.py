"""The product with master weights as an op: round both operands, and pass gradients straight through.

The forward pass packs the weights and runs the integer kernels. It keeps only its inputs and the scales;
the backward pass rounds both operands again for two floating-point products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tritwise.arrays import locate
from tritwise.backends import get_backend
from tritwise.backends.base import MAX_COLUMNS, Backend, Packed
from tritwise.backends.recipe import WHOLE, Recipe
from tritwise.coded import MIN_GROUP
from tritwise.errors import ArgumentError, ShapeError
from tritwise.torch_ops.library import (
    as_rows,
    as_type,
    autocast_type,
    define,
    helpers_for,
    is_traced,
    multiply,
    sum_of_rows,
)
from tritwise.torch_ops.operands import check_operands, product, shaped_like


def check_recipe(shape: tuple[int, ...], recipe: Recipe) -> None:
    if len(shape) != 2 or min(shape) < 1 or shape[1] > MAX_COLUMNS:
        raise ShapeError(f"The weights are {list(shape)}, but must be [N, K], not empty, K <= {MAX_COLUMNS}.")
    if recipe.bits not in (1, 2):
        raise ArgumentError(f"bits is {recipe.bits}, but must be 1, or 2 for ternary weights.")
    group = recipe.group
    if group not in (WHOLE, shape[1]) and (group < MIN_GROUP or group & group - 1 or shape[1] % group):
        raise ArgumentError(
            f"group_size is {group}, but must be a power of two from {MIN_GROUP} up that divides the "
            f"{shape[1]} inputs, None (a scale per row) or 'tensor'."
        )


def quantize(weight: Tensor, recipe: Recipe) -> tuple[Backend, Packed, Tensor]:
    """The weights' device, their packed form, and its scales. Gradients must be off."""
    check_recipe(weight.shape, recipe)
    backend, _ = locate(weight, "weight")
    packed, scales = helpers_for(weight).quantize(backend, weight.contiguous(), recipe)
    return backend, packed, scales


def _bit_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bits: int,
    group: int,
    half: bool,
    activations: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The result, and the scales."""
    recipe = Recipe(bits, group, half)
    if not x.numel():
        backend, packed, scales = quantize(weight, recipe)
        return product(backend, x, packed, bias, activations, dtype), scales
    check_recipe(shape := weight.shape, recipe)
    backend, _ = locate(weight, "weight")
    check_operands(backend, x, shape, bias, activations)
    operands = as_rows(x), weight.contiguous(), bias
    y, scales = helpers_for(x).forward(backend, *operands, recipe, activations, dtype)
    return shaped_like(y, x), scales


def _fake(x: Tensor, weight: Tensor, bias: Any, bits: int, group: int, *rest: Any) -> tuple[Tensor, Tensor]:
    n, k = weight.shape
    scales = x.new_empty(n, k // (group or k), dtype=torch.float32)
    return x.new_empty(*x.shape[:-1], n, dtype=rest[-1]), scales


def _bit_linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bits: int,
    group: int,
    per_token: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """Those `wanted` of the gradients of x and of the weights.

    One op, so that a compiler cannot choose to keep the rounded operands from the forward pass.
    """
    if not x.numel():
        return [each.new_zeros(each.shape) for each, want in zip((x, weight), wanted, strict=True) if want]
    device, (for_x, for_weight), rows = helpers_for(x), wanted, as_rows(x)
    working, grads = device.working_type(grad.dtype), []
    operands = rows.contiguous() if for_weight and per_token else None, weight.contiguous() if for_x else None
    recipe = Recipe(bits, group, False)
    rounded, floats = device.round_operands(
        get_backend(x.device), *operands, scales.contiguous(), recipe, working
    )
    grad = as_type(as_rows(grad), working)
    if for_x and for_weight and rounded is not None and working is x.dtype and x.numel() > weight.numel():
        grad_weight = multiply(grad.T, rounded, weight.new_empty(weight.shape))
        return [
            shaped_like(multiply(grad, floats, rounded), x),
            grad_weight,
        ]  # the larger memory serves again
    if for_x:
        grads.append(x.new_empty(x.shape))
        multiply(grad, floats, as_rows(grads[0]))
    if for_weight:
        if floats is None or working is not weight.dtype:  # otherwise that memory serves again
            del floats
            floats = weight.new_empty(weight.shape)
        grads.append(multiply(grad.T, as_type(rows, working) if rounded is None else rounded, floats))
    return grads


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape) for tensor, want in zip((x, weight), rest[-1], strict=True) if want
    ]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, bits, group, _, activations, _ = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.settings, ctx.bias_type = (bits, group, activations == "int8_per_token"), getattr(bias, "dtype", None)


def _save_for_op(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, compute: Callable) -> tuple:
    *wanted, for_bias = ctx.needs_input_grad[:3]
    grads = compute(grad, *ctx.saved_tensors, *ctx.settings, wanted)
    grad_bias = sum_of_rows(grad, ctx.bias_type) if for_bias else None
    return grads[0] if wanted[0] else None, grads[-1] if wanted[1] else None, grad_bias


_gradients_once = once_differentiable(_gradients)


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple:
    return *_gradients_once(ctx, grad, bit_linear_backward), *(None,) * 5


bit_linear = define(_bit_linear, _fake, _save_for_op, _backward)
bit_linear_backward = define(_bit_linear_backward, _fake_backward)


class _Direct(torch.autograd.Function):
    """The same without the dispatcher, which would take the host longer than the kernels take a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple) -> Tensor:
        inputs: Any = x, weight, bias, *settings
        _save(ctx, inputs, output := _bit_linear(*inputs))
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        compute = _gradients_once if torch.is_grad_enabled() else _gradients  # the guard takes a while
        return *compute(ctx, grad, _bit_linear_backward), None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, activations: str) -> Tensor:
    """What `BitLinear` computes."""
    settings = *recipe, activations, autocast_type(x)
    if is_traced(x):
        return bit_linear(x, weight, bias, *settings)[0]
    return _Direct.apply(x, weight, bias, settings)
