"""The kernels as PyTorch ops, `torch.ops.tritwise.*`, which autograd and `torch.compile` understand.

Importing this package registers them. The functions here have the signatures of the public kernels.
"""

from typing import Any

import torch
from torch import Tensor

from tritwise.errors import ArgumentError, DTypeError, ShapeError
from tritwise.matrix import PackedMatrix
from tritwise.torch_ops import dense, master, packed
from tritwise.torch_ops.operands import check_rule

__all__ = ["dense", "linear", "master", "matmul", "norm", "packed"]


def linear(x: Tensor, w: Any, bias: Any, activations: str, out: Any) -> Tensor:
    check_rule(activations)
    if isinstance(w, PackedMatrix):
        _check_tensors(bias=bias)
        return _into(out, packed.packed_linear(x, *packed.flatten(w), bias, activations, x.dtype))
    if activations == "int8_per_token":
        raise ArgumentError('activations="int8_per_token" needs packed weights. See tritwise.nn.BitLinear.')
    _check_tensors(w=w, bias=bias)
    return _into(out, dense.linear(x, w, bias))


def matmul(a: Tensor, b: Any, out: Any, accumulate: bool) -> Tensor:
    _check_tensors(b=b, out=out)
    if accumulate and out is None:
        raise ArgumentError("accumulate=True adds to `out`, so it needs one.")
    return _into(out, dense.matmul(a, b), accumulate)


def norm(x: Tensor, weight: Any, bias: Any, eps: float, out: Any, center: bool) -> Tensor:
    _check_tensors(weight=weight, bias=bias)
    if not isinstance(eps, int | float):
        raise ArgumentError(f"eps is {eps!r}, but must be a Python number.")
    return _into(out, dense.norm(x, weight, bias, eps, center))


def _check_tensors(**operands: Any) -> None:
    for name, value in operands.items():
        if value is not None and not isinstance(value, torch.Tensor):
            raise DTypeError(
                f"{name} is a {type(value).__name__}, but must be a tensor for autograd or torch.compile."
            )


def _into(out: Any, y: Tensor, accumulate: bool = False) -> Tensor:
    if out is None:
        return y
    _check_tensors(out=out)
    if out.shape != y.shape or out.dtype is not y.dtype or out.device != y.device:
        raise ShapeError(
            f"out is {list(out.shape)}, {out.dtype}, on {out.device}, "
            f"but the result is {list(y.shape)}, {y.dtype}, on {y.device}."
        )
    return out.add_(y) if accumulate else out.copy_(y)
