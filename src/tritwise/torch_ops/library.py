"""What the ops share: how one is registered, and where its device's helpers are."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tritwise import ops
from tritwise.errors import DeviceError

_LIBRARY = torch.library.Library("tritwise", "DEF")


def define(kernel: Callable, fake: Callable, save: Callable | None = None, backward: Any = None) -> Any:
    """Register `kernel` as torch.ops.tritwise.<its name>. Its annotations are the schema."""
    name = kernel.__name__.removeprefix("_")
    _LIBRARY.define(
        name + torch.library.infer_schema(kernel, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
    )
    _LIBRARY.impl(name, torch.compiler.disable(torch.no_grad()(kernel)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tritwise::{name}", fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(f"tritwise::{name}", backward, setup_context=save, lib=_LIBRARY)
    return getattr(torch.ops.tritwise, name).default


def helpers(kind: str) -> ModuleType:
    """The module with what the ops need of a type of device."""
    if kind == "cpu":  # import statements, since torch.compile can follow those
        from tritwise.torch_ops import on_cpu

        return on_cpu
    if kind == "cuda":
        from tritwise.backends.cuda import training as on_cuda

        return on_cuda
    raise DeviceError(f"The weights are on {kind}, but PyTorch's side of tritwise runs on cpu and cuda only.")


_imported_helpers = cache(helpers)


def helpers_for(x: Tensor) -> ModuleType:
    """The same without the time of an import statement, for code that no compiler follows."""
    return _imported_helpers("cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type)


def is_traced(x: Tensor) -> bool:
    """Whether a call must go through an op, because PyTorch records it or `x` may hold no values."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch.jit.is_tracing()


def autocast_type(x: Tensor) -> torch.dtype:
    """The type in which `nn.Linear` would give its result."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def linear_at_once(x: Tensor, w: Any, bias: Tensor | None, activations: Any) -> Tensor:
    """`tritwise.linear` for a call that PyTorch need not see, without the dispatcher's time."""
    return (helpers_for(x).linear if x.is_cpu else ops.linear)(x, w, bias, activations)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # `to` takes microseconds to do nothing


def sum_of_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return as_rows(x).sum(0, dtype=torch.float32).to(dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """a @ b into `out`, which may have another type. Autocast leaves calls with `out` alone."""
    if out.dtype is a.dtype:
        return torch.mm(a, b, out=out)
    if out.is_cuda and out.dtype is torch.float32:
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    return out.copy_(torch.mm(a, b, out=a.new_empty(out.shape)))
