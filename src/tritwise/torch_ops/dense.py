"""The dense kernels as ops: `linear`, `matmul` and `norm`. Their gradients are computed in float32."""

from typing import Any

import torch
from torch import Tensor

from tritwise import ops
from tritwise.torch_ops.library import as_rows, define, sum_of_rows


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple:
    (a, b), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad
    return matmul(grad, b.T) if for_a else None, matmul(a.T, grad) if for_b else None


matmul = define(_matmul, lambda a, b: a.new_empty(a.shape[0], b.shape[-1]), _save, _matmul_backward)


def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return ops.linear(x, w, bias)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple:
    (x, w, bias), (for_x, for_w, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
    batches = w.shape[0] if w.ndim == 3 else 1  # the rows of each weight batch lie one after another
    rows = x.shape[:-1].numel() // max(batches, 1)
    wide = grad.float().reshape(batches, rows, w.shape[-2])
    grads: list[Tensor | None] = [None, None, sum_of_rows(grad, bias.dtype) if for_bias else None]
    with torch.autocast(x.device.type, enabled=False):
        if for_x:
            grads[0] = (wide @ w.float()).reshape(x.shape).to(x.dtype)
        if for_w:
            grads[1] = (wide.mT @ x.float().reshape(batches, rows, w.shape[-1])).reshape(w.shape).to(w.dtype)
    return tuple(grads)


linear = define(_linear, lambda x, w, bias: x.new_empty(*x.shape[:-1], w.shape[-2]), _save, _linear_backward)


def _norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    return (ops.layer_norm if center else ops.rms_norm)(x, weight, bias, eps)


def _norm_backward(ctx: Any, grad: Tensor) -> tuple:
    (x, weight, bias), (eps, center) = ctx.saved_tensors, ctx.settings
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]

    def centered(rows: Tensor) -> Tensor:
        return rows - rows.mean(1, keepdim=True) if center else rows

    rows, wide = centered(as_rows(x).float()), as_rows(grad).float()
    inverse = torch.rsqrt((rows * rows).mean(1, keepdim=True) + eps)
    normed, grad_x = rows * inverse, None
    if for_x:
        inner = wide if weight is None else wide * weight
        grad_x = (centered(inner) - normed * (inner * normed).mean(1, keepdim=True)) * inverse
        grad_x = grad_x.reshape(x.shape).to(x.dtype)
    grad_weight = sum_of_rows(wide * normed, weight.dtype) if for_weight else None
    return grad_x, grad_weight, sum_of_rows(wide, bias.dtype) if for_bias else None, None, None


norm = define(_norm, lambda x, *_: x.new_empty(x.shape), _save, _norm_backward)
