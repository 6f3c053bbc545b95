"""The product with a `PackedMatrix` as an op. Gradients pass straight through the rounding of x.

An op takes only tensors and numbers, so the matrix goes in as its device's buffers and a `form`:
N, K, bits, zero, group size, has minimums, has float16 scales, and a flag of the back end's.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tritwise.backends import get_backend
from tritwise.backends.base import Backend, Packed
from tritwise.coded import Coding
from tritwise.matrix import PackedMatrix
from tritwise.torch_ops.library import (
    as_rows,
    as_type,
    autocast_type,
    define,
    helpers,
    helpers_for,
    is_traced,
    linear_at_once,
    multiply,
    needs_grad,
    sum_of_rows,
)
from tritwise.torch_ops.operands import product


def flatten(w: PackedMatrix) -> tuple[list[Tensor], list[int]]:
    """The `buffers` and `form` that the ops take. They share the matrix's memory."""
    c = w.packed.coding
    buffers, half, flag = helpers(w.backend.name.partition(":")[0]).flatten(w.packed)
    return buffers, [*c.shape, c.bits, c.zero, c.group_size, int(c.has_minimums), int(half), int(flag)]


@lru_cache(1024)
def _coding(n: int, k: int, bits: int, zero: int, group_size: int, minimums: int, half: int) -> Coding:
    return Coding((n, k), bits, zero, group_size, np.dtype("f2" if half else "f4"), bool(minimums))


def _unflatten(buffers: Sequence[Tensor], form: Sequence[int]) -> tuple[Backend, Packed]:
    device = buffers[0].device
    return get_backend(device), helpers(device.type).unflatten(buffers, _coding(*form[:-1]), bool(form[-1]))


def _packed_linear(
    x: Tensor,
    buffers: list[Tensor],
    form: list[int],
    bias: Tensor | None,
    activations: str,
    dtype: torch.dtype,
) -> Tensor:
    backend, w = _unflatten(buffers, form)
    return product(backend, x, w, bias, activations, dtype)


def _packed_linear_backward(
    grad: Tensor, buffers: list[Tensor], form: list[int], dtype: torch.dtype
) -> Tensor:
    """grad @ w. One op, so that a compiler cannot choose to keep the weights as floats."""
    return _input_gradient(grad, *_unflatten(buffers, form), dtype)


def _input_gradient(grad: Tensor, backend: Backend, w: Packed, dtype: torch.dtype) -> Tensor:
    device, out = helpers_for(grad), grad.new_empty(*grad.shape[:-1], w.coding.shape[1], dtype=dtype)
    working = device.working_type(grad.dtype)
    multiply(as_type(as_rows(grad), working), device.dequantize(backend, w, working), as_rows(out))
    return out


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, buffers, ctx.form, bias = inputs[:4]
    ctx.buffers, ctx.types = buffers, (x.dtype, None if bias is None else bias.dtype)  # buffers never change


@once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple:
    for_x, _, _, for_bias = ctx.needs_input_grad[:4]
    grad_x = packed_linear_backward(grad, ctx.buffers, ctx.form, ctx.types[0]) if for_x else None
    return grad_x, sum_of_rows(grad, ctx.types[1]) if for_bias else None


def _backward(ctx: Any, grad: Tensor) -> tuple:
    grad_x, grad_bias = _gradients(ctx, grad)
    return grad_x, [None] * len(ctx.buffers), None, grad_bias, None, None


packed_linear = define(
    _packed_linear,
    lambda x, buffers, form, bias, activations, dtype: x.new_empty(*x.shape[:-1], form[0], dtype=dtype),
    _save,
    _backward,
)
packed_linear_backward = define(
    _packed_linear_backward,
    lambda grad, buffers, form, dtype: grad.new_empty(*grad.shape[:-1], form[1], dtype=dtype),
)


class _Direct(torch.autograd.Function):
    """The same without the dispatcher, which takes longer than a small layer does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, w: PackedMatrix, settings: tuple) -> Tensor:
        ctx.matrix, ctx.types = w, (x.dtype, None if bias is None else bias.dtype)
        return product(w.backend, x, w.packed, bias, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        w, (for_x, for_bias) = ctx.matrix, ctx.needs_input_grad[:2]
        grad_x = _input_gradient(grad, w.backend, w.packed, ctx.types[0]) if for_x else None
        return grad_x, sum_of_rows(grad, ctx.types[1]) if for_bias else None, None, None


def linear(x: Tensor, w: PackedMatrix, bias: Tensor | None, activations: str) -> Tensor:
    """What `PackedLinear` computes."""
    dtype = autocast_type(x)
    if is_traced(x):
        return packed_linear(x, *flatten(w), bias, activations, dtype)
    if needs_grad(x, bias):
        return _Direct.apply(x, bias, w, (activations, dtype))
    if dtype is x.dtype:
        return linear_at_once(x, w, bias, activations)
    return product(w.backend, x, w.packed, bias, activations, dtype)
