"""What the ops need of the CPU beyond the public kernels. `backends.cuda.training` has the same functions."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import Tensor

from tritwise import ops
from tritwise.arrays import beside, result, to_host
from tritwise.backends.cpu import panels, training
from tritwise.backends.cpu.job import lent_pool
from tritwise.backends.cpu.memory import ALIGNMENT, Buffer, address_of
from tritwise.backends.cpu.openmp import OpenMpPool
from tritwise.backends.recipe import Recipe
from tritwise.coded import Coding
from tritwise.machine import get_threads
from tritwise.plan import Rule
from tritwise.torch_ops.library import as_type

TYPES: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: bfloat16,
}
_PROCESS = os.getpid()  # in a forked child, OpenMP would wait for ever for the threads of the parent


@cache
def _pytorchs_pool() -> OpenMpPool | None:
    usable = sys.platform == "linux" and torch.backends.openmp.is_available()
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if usable else None
    return parallel and OpenMpPool(parallel)


def _on_pytorchs_threads(function: Callable) -> Callable:
    """If there are as many of them as of ours: for a team of another size, OpenMP would start new threads."""

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        usable = torch.get_num_threads() == get_threads() and os.getpid() == _PROCESS
        token = lent_pool.set(_pytorchs_pool() if usable else None)
        try:
            return function(*arguments)
        finally:
            lent_pool.reset(token)

    return wrapper


linear = _on_pytorchs_threads(ops.linear)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[np.ndarray, Tensor]:
    """Two views of new memory. NumPy asks for huge pages, where PyTorch would fault on every 4 KiB."""
    array = Buffer(shape[0] * shape[1] * dtype.itemsize).array.reshape(shape[0], -1)
    return array.view(TYPES[dtype]), torch.from_numpy(array).view(dtype)


@_on_pytorchs_threads
def quantize(backend: Any, weight: Tensor, recipe: Recipe) -> tuple[panels.Panels, Tensor]:
    """Contiguous master weights as a packed matrix, and its scales."""
    packed, scales = training.quantize(to_host(weight), recipe)
    return packed, torch.from_numpy(scales)


@_on_pytorchs_threads
def round_operands(
    backend: Any, x: Tensor | None, weight: Tensor | None, scales: Tensor, recipe: Recipe, dtype: torch.dtype
) -> tuple[Any, Any]:
    """The floats that "int8_per_token" makes of contiguous rows, and `quantize` of weights; None of None."""
    rounded_x = rounded_weight = None
    if x is not None:
        out, rounded_x = _empty(x.shape, dtype)
        training.round_tokens(to_host(x), out)
    if weight is not None:
        out, rounded_weight = _empty(weight.shape, dtype)
        training.round_weights(to_host(weight), to_host(scales), recipe.bits, out)
    return rounded_x, rounded_weight


@_on_pytorchs_threads
def product(
    backend: Any, x: Tensor, w: panels.Panels, bias: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    """x [M, K] @ w.T + bias, as `dtype`."""
    rows = beside(backend, x if x.dtype is dtype else x.float(), "x")
    y = backend.empty((len(rows), w.coding.shape[0]), rows.dtype)
    backend.packed_linear(rows, w, None if bias is None else beside(backend, bias, "bias"), rule, y)
    return as_type(result(y, x, None), dtype)


def forward(
    backend: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    rule: Rule,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`product` with what `quantize` makes of `weight`, and the scales."""
    packed, scales = quantize(backend, weight, recipe)
    return product(backend, x, packed, bias, rule, dtype), scales


@_on_pytorchs_threads
def dequantize(backend: Any, w: panels.Panels, dtype: torch.dtype) -> Tensor:
    if w.coding.bits > 2 or w.coding.has_minimums or dtype not in TYPES:
        return torch.from_numpy(backend.unpack(w).dequantize()).to(dtype)
    out, floats = _empty(w.coding.shape, dtype)
    training.dequantize(w, out)
    return floats


def working_type(dtype: torch.dtype) -> torch.dtype:
    """For the products of a backward pass. Without AVX-512, PyTorch's 16-bit ones are many times slower."""
    fast = dtype is torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype if fast else torch.float32


def flatten(w: panels.Panels) -> tuple[list[Tensor], bool, bool]:
    """The memory of a matrix, whether its scales are float16, and a flag for `unflatten`."""
    memory = torch.from_numpy(w.buffer.array) if w.tensor is None else w.tensor
    return [memory], w.layout.scale_bytes == 2 * panels.PANEL, w.layout.signs


def unflatten(buffers: Sequence[Tensor], coding: Coding, signs: bool) -> panels.Panels:
    layout, memory = panels.layout_of(coding, not signs), buffers[0].numpy()
    assert memory.shape == (layout.panels * layout.panel_bytes,) and address_of(memory) % ALIGNMENT == 0
    return panels.Panels(coding, len(memory), layout, Buffer(len(memory), within=memory))
