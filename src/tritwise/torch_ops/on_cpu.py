"""What the ops need of the CPU beyond the public kernels. `backends.cuda.training` has the same functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritwise.arrays import beside, result, to_host
from tritwise.backends.cpu import panels, training
from tritwise.backends.cpu.memory import ALIGNMENT, Buffer, address_of
from tritwise.backends.recipe import Recipe
from tritwise.coded import Coding
from tritwise.plan import Rule


def quantize(backend: Any, weight: Tensor, recipe: Recipe) -> tuple[panels.Panels, Tensor]:
    """Contiguous master weights as a packed matrix, and its scales."""
    matrix = training.quantize(to_host(weight), recipe)
    return backend.pack(matrix), torch.from_numpy(matrix.scales)


def round_operands(
    backend: Any, x: Tensor | None, weight: Tensor | None, scales: Tensor, recipe: Recipe, dtype: torch.dtype
) -> tuple[Any, Any]:
    """The floats that "int8_per_token" makes of contiguous rows, and `quantize` of weights; None of None."""
    rounded_x = rounded_weight = None
    if x is not None:
        values = x.abs().float()
        scale = torch.div(127.0, values.amax(1, keepdim=True).clamp_(min=1e-5))
        rounded_x = torch.mul(x, scale, out=values).round_().div_(scale).to(dtype)
    if weight is not None:
        rounded_weight = torch.empty_like(weight, dtype=dtype)
        training.round_weights(to_host(weight), to_host(scales), recipe.bits, to_host(rounded_weight))
    return rounded_x, rounded_weight


def product(
    backend: Any, x: Tensor, w: panels.Panels, bias: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    """x [M, K] @ w.T + bias, as `dtype`."""
    rows = beside(backend, x if x.dtype is dtype else x.float(), "x")
    y = backend.empty((len(rows), w.coding.shape[0]), rows.dtype)
    backend.packed_linear(rows, w, None if bias is None else beside(backend, bias, "bias"), rule, y)
    return result(y, x, None).to(dtype)


def dequantize(backend: Any, w: panels.Panels, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(backend.unpack(w).dequantize()).to(dtype)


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
