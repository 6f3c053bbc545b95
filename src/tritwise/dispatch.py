"""The public kernels as users call them: directly, or as PyTorch ops if autograd or a compiler watches."""

import sys
from functools import wraps
from typing import Any

from numpy import ndarray

from tritwise import ops
from tritwise.plan import Rule


def _watched(x: Any, second: Any, third: Any) -> bool:
    """Whether `x` is a tensor, and PyTorch has to see the call."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return False
    needs_grad = (
        x.requires_grad or getattr(second, "requires_grad", False) or getattr(third, "requires_grad", False)
    )
    return (needs_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling()


def _torch_ops() -> Any:
    from tritwise import torch_ops

    return torch_ops


@wraps(ops.linear)
def linear(x: Any, w: Any, bias: Any = None, activations: Rule = "float", out: Any = None) -> Any:
    if type(x) is not ndarray and _watched(x, w, bias):
        return _torch_ops().linear(x, w, bias, activations, out)
    return ops.linear(x, w, bias, activations, out)


@wraps(ops.matmul)
def matmul(a: Any, b: Any, out: Any = None, accumulate: bool = False) -> Any:
    if type(a) is not ndarray:
        a, b = _autocast(a), _autocast(b)
        if _watched(a, b, out):
            return _torch_ops().matmul(a, b, out, accumulate)
    return ops.matmul(a, b, out, accumulate)


@wraps(ops.layer_norm)
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, out: Any = None) -> Any:
    if type(x) is not ndarray and _watched(x, weight, bias):
        return _torch_ops().norm(x, weight, bias, eps, out, True)
    return ops.layer_norm(x, weight, bias, eps, out)


@wraps(ops.rms_norm)
def rms_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, out: Any = None) -> Any:
    if type(x) is not ndarray and _watched(x, weight, bias):
        return _torch_ops().norm(x, weight, bias, eps, out, False)
    return ops.rms_norm(x, weight, bias, eps, out)


def _autocast(x: Any) -> Any:
    """`matmul` is one of the ops that autocast runs in float32."""
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16):
        return x.float() if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") else x
    return x
