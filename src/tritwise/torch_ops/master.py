"""The product with master weights as an op: round both operands, and pass gradients straight through.

The forward pass packs the weights and runs the integer kernels. It keeps only its inputs and the scales;
the backward pass rounds each operand again, one at a time, for two floating-point products.
"""

from typing import Any

import torch
from torch import Tensor

from tritwise.arrays import beside, locate
from tritwise.backends.base import MAX_COLUMNS, Backend, Packed
from tritwise.backends.recipe import WHOLE, Recipe
from tritwise.coded import MIN_GROUP
from tritwise.errors import ArgumentError, ShapeError
from tritwise.torch_ops.library import as_rows, define, helpers, multiply, sum_of_rows
from tritwise.torch_ops.operands import product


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
    return backend, *helpers(weight.device.type).quantize(backend, weight.contiguous(), recipe)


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
    with torch.no_grad():
        backend, packed, scales = quantize(weight, Recipe(bits, group, half))
        return product(backend, x, packed, bias, activations, dtype), scales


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
        return [
            tensor.new_zeros(tensor.shape) for tensor, want in zip((x, weight), wanted, strict=True) if want
        ]
    with torch.no_grad():
        backend, device = locate(weight, "weight")[0], helpers(x.device.type)
        beside(backend, scales, "scales")
        working, grads = device.working_type(grad.dtype), []
        grad, floats = as_rows(grad).to(working), None
        if wanted[0]:
            floats = weight.new_empty(weight.shape, dtype=working)
            device.round_weights(
                backend, weight.contiguous(), scales.contiguous(), Recipe(bits, group, False), floats
            )
            grads.append(x.new_empty(x.shape))
            multiply(grad, floats, as_rows(grads[0]))
        if wanted[1]:
            if floats is None or working is not weight.dtype:  # otherwise that memory serves again
                del floats
                floats = weight.new_empty(weight.shape)
            rows = device.round_tokens(backend, as_rows(x), working) if per_token else as_rows(x).to(working)
            grads.append(multiply(grad.T, rows, floats))
    return grads


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape) for tensor, want in zip((x, weight), rest[-1], strict=True) if want
    ]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, bits, group, _, activations, _ = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.bias_type = (bits, group, activations == "int8_per_token"), getattr(bias, "dtype", None)


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple:
    if grad is None:
        return (None,) * 8
    *wanted, for_bias = ctx.needs_input_grad[:3]
    grads = iter(bit_linear_backward(grad, *ctx.saved_tensors, *ctx.settings, wanted))
    grad_bias = sum_of_rows(grad, ctx.bias_type) if for_bias else None
    return *(next(grads) if want else None for want in wanted), grad_bias, *(None,) * 5


bit_linear = define(_bit_linear, _fake, _save, _backward)
bit_linear_backward = define(_bit_linear_backward, _fake_backward)
